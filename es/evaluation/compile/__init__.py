"""The compiled path: the batched pass is traced once, compiled, and replayed for as long as its guards hold."""
