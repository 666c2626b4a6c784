"""A session's function inside other libraries: `adapters.scipy`, `adapters.torch` and `adapters.jax`."""
