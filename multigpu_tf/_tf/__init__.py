"""TensorFlow's private names, walking and editing its graphs, and devices."""
