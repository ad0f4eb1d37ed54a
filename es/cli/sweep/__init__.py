"""`es sweep`: both trainers over a grid of settings. The presets are the TOML files here."""
