"""Graphs, their derivatives, and the compiler and runtime that compute them. Knows nothing of HTTP."""
