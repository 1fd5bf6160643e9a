"""Adapters of every dialect: read into one form, applied lazily to a base, and written."""
