"""How outputs merge over towers, batches and ranks."""
