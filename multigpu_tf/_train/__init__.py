"""``Trainer``."""
