"""What is trained: data sets, the user's own tasks, and the built-in models."""
