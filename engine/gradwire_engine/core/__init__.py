"""What every stage shares: tensors, sizes, types, errors, and how a call to an op is recorded."""
