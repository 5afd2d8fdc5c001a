"""Proximal policy optimisation on towers, for any Gymnasium environment."""
