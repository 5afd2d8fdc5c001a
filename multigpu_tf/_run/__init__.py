"""The host's side of training. Nothing here builds an op."""
