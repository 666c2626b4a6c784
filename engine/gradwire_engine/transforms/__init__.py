"""Functions from graphs of primitives to graphs of primitives."""
