"""Relaxed hybrid consensus ADMM."""
