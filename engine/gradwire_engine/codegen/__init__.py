"""Writes kernels as LLVM IR with explicit vectors, and turns them into machine code."""
