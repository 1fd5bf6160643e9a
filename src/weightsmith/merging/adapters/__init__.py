"""Adapters as results: of a merge, or of the difference between two models."""
