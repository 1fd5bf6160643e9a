"""Checkpoints as lazy mappings from names to tensors, and the engine that computes them."""
