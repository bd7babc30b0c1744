"""Waits until the program has started PyTorch, then installs and removes levers as gitmd orders."""
