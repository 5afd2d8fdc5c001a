"""Device lists, session settings, and weights in and out."""
