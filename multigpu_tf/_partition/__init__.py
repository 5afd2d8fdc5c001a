"""Spreads a finished one-device graph over towers: read it, plan each op, build the plan."""
