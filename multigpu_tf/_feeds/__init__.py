"""Rows from the host to the towers."""
