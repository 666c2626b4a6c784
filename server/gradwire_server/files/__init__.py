"""Users' files and data frames, as tensors. The client uses these too, so they load no compiler."""
