"""ONNX's operators, each as a function that records ops. Importing the modules fills `OPERATORS`.

A function's parameters are the operator's inputs in order, and its attributes by name. So it serves the opsets in which
an input was still an attribute, and an attribute that it does not know is refused. An operator that ONNX itself defines
by a function needs no entry.
"""

from gradwire_engine.onnx.operators import arithmetic, control_flow, images, networks, shapes  # noqa: F401
from gradwire_engine.onnx.operators.table import OPERATORS

__all__ = ["OPERATORS"]
