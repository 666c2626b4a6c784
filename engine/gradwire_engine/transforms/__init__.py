"""The passes that build and rewrite a program's graph of primitives.

| Modules | Job |
|---|---|
| `expansion`, `outlining` | Make that graph from a caller's |
| `reverse`, `forward`, `jacobians`, `slopes`, `sparse` | Add derivatives |
| `batching`, `blocks`, `sharding` | Spread a computation over many points or workers |
| `calls`, `loops`, `while_loops`, `deferred` | Hold the primitives with a body, whose rules apply the passes to it |
| `newton`, `spectral` | Build a solver and matrix decompositions, with derivatives of their own |
| `linearity`, `patterns`, `loop_flattening` | Only analyse a graph |
| `simplify` | Runs after all derivatives, for the compiler, the writer of ONNX or the search for a pattern |

No pass changes a node. Each adds new nodes and returns their tensors.
"""
