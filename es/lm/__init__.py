"""Fine-tuning a `transformers` model. `completions` is the objective, and the place to start reading."""
