"""Tracing a tower function, its outputs, and ``Towers``."""
