"""Chooses a layout for each value, and a strategy for each node."""
