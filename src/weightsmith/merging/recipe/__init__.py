"""The recipe language: mergekit's, extended."""
