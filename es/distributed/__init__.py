"""Several workers on one run: how they share a generation's jobs, stay alike, and survive one another."""
