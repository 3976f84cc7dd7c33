"""Local search over supports: working sets, exact swaps and perturbation."""
