"""Where variables live, and sums over towers and ranks."""
