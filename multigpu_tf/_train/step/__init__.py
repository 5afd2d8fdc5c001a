"""Builds the training step and its loop, and runs nothing."""
