"""The compiler: from a one-device graph to the ops that the towers run."""
