"""Users' files, as tensors. The client uses these too, so they load no compiler."""
