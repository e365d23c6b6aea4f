"""Finds PyTorch memory that is held for nothing. `tracker` writes a `trace`, which `analysis` judges."""
