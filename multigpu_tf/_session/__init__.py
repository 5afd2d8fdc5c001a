"""The front door: sessions and functions that spread what a program runs."""
