"""Ways to compute the losses of a chunk of members."""
