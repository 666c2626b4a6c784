"""ONNX models, in and out.

`reader` walks a model, and records ops for each node by the table in `operators`. Arithmetic on shapes is done as it
reads (`folding`), on named sizes, so no size gets fixed.

`writer` expands some nodes into primitives, which `lowering` and `elementwise` turn into ONNX's operators. Primitives
exist only for whole sizes, so it does that at several, and `sizes` finds how each constant follows from them.
"""
