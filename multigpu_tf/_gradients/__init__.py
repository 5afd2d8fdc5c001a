"""Per-tower gradients in, one list out."""
