"""Find a classifier's feature maps, and cut it into a trunk and a head."""
