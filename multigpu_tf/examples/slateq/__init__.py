"""SlateQ on towers, with a small recommender simulator."""
