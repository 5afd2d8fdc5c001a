"""Batches on the host. NumPy only."""
