"""The connections on which ranks meet, and hear of failures. No tensor goes here."""
