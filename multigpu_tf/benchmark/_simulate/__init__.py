"""Predicts a step's time on hardware that is not here.

``capture`` traces a real step, ``partitions`` turns the trace into a ``Step``, ``predict`` prices
that on some ``Hardware``, and ``scheduler`` plays it through.
"""
