"""Losses that a library user can take as they are. They know nothing of the command line."""
