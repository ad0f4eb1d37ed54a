"""From a seed to perturbations, and the lazy population that they make."""
