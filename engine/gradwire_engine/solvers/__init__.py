"""Long computations on a model. Each runs in short slices, between which the model is whole."""
