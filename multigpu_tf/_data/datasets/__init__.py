"""Reading a ``tf.data.Dataset`` without leaving the graph."""
