"""From ops to nodes."""
