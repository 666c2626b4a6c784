"""Compiles a graph of primitives to bytecode. `stages.py` lists the stages, and `printing.py` shows their output."""
