"""A group as ``Towers`` and ``Trainer`` use it."""
