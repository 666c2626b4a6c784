"""The small closed set that programs are made of. Each has a shape rule and a derivative rule."""
