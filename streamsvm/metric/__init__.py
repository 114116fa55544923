"""Training the distances of the regions: a warp of each feature, and a matrix."""
