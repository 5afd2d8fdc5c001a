"""Builds the ops that the nodes' plans call for."""
