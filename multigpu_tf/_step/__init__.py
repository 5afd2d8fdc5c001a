"""The graph of a training step. Nothing here runs a session."""
