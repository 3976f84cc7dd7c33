"""Sums over rows: those of one rank, and those of all ranks as the coordinator sees them."""
