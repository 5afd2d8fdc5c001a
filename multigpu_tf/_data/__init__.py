"""Batches, and the feeds that bring them to the devices."""
