"""Kernels that are the same for every graph. `runtime.native.kernel` describes how one is called."""
