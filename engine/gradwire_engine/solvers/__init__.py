"""Long computations on a model. Each changes it only in short turns, between which it is whole."""
