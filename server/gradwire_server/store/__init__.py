"""Durability: named arrays for each session, in a database."""
