"""Offline reinforcement learning: ``python -m multigpu_tf.examples.offline --help``.

From the files to the towers: ``_files`` reads records, ``_records`` checks them, ``_batches`` makes
training rows, ``_pipeline`` runs those three on Ray Data, and ``_learner`` trains one of
``_algorithms`` on the stream. The first four import no TensorFlow, so workers start quickly.
"""
