"""A run's settings: typed dataclasses, from which flags, TOML keys and checks follow. None of this needs torch."""
