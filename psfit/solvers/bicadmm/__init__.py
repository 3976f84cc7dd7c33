"""Bi-linear consensus ADMM."""
