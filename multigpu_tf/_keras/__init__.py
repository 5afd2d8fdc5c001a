"""Keras models and optimizers in a session. Keras itself is never imported."""
