"""The batched path: one call of the loss for a whole chunk, under `torch.vmap`."""
