"""Runs tapes. Everything here that is hot is compiled by numba once, and cached on disk."""
