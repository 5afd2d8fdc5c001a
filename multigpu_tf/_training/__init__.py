"""Towers, a feed and optimizers, joined into ``Trainer``."""
