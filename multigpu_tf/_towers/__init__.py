"""Replicates a function over devices, and merges its outputs and gradients."""
