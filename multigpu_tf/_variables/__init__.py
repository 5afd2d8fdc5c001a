"""Where variables live, and how their gradients are added up."""
