"""Fine-tuning Hugging Face causal language models. `transformers` is imported when the first one is loaded."""
