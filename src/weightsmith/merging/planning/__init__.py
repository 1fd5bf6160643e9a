"""Deciding, from headers and configs alone, how each tensor of the result is made."""
