"""`ActivityES`: gradient estimates from noise on the outputs of layers, with forward passes only."""
