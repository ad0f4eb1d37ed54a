"""What is searched, batches, noise and populations, and the formats that they are stored in."""
