"""Gradient tracking inside an augmented Lagrangian."""
