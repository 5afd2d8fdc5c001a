"""Runs the steps, with the history and checkpoints, and builds nothing."""
