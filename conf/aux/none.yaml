# No auxiliary network, and so no download.
{}
