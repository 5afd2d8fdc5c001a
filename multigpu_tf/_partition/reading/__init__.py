"""Turns TensorFlow ops into one flat list of nodes. Nothing here changes the graph."""
