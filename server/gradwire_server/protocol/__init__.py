"""The messages and their encodings. The client imports these too, so nothing here loads FastAPI or numba."""
