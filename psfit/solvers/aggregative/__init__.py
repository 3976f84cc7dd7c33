"""Sparse aggregative optimisation."""
