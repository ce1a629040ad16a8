"""Write changed weights in the format that the original came in."""
