"""The local search over supports; docs/bicadmm.md describes it."""
