"""Formulas: text such as `b1 * (1 - exp(-b2 * x))`. It is parsed, never executed."""
