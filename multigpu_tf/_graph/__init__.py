"""Reading, copying, editing and compiling TensorFlow graphs."""
