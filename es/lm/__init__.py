"""A causal language model's completions, as a reward."""
