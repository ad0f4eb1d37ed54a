"""Sigma and the learning rate, from a short measurement on one batch. It leaves the weights as they are."""
