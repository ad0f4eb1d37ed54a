"""The kinds of task that read data."""
