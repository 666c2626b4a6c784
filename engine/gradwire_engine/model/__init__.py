"""A graph with numbers in it, and the calls that compute on it."""
