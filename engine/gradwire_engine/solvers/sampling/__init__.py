"""The solver behind the `sample` job.

| Module | Job |
|---|---|
| `target` | The density on unbounded coordinates, as a program; and the way back from those to the nodes' values |
| `chains` | Advances one chain, with `runtime/nuts.py`, and adapts its mass matrix |
| `sampler` | Runs the chains in rounds on threads or on a cluster, and keeps their draws |
| `diagnostics` | The summary, R-hat, effective sizes and warnings |
"""
