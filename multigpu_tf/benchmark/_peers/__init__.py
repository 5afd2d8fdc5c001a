"""Other ways to train towers. None of them uses this library."""
