"""Checkpoints of a run: their files, what they hold, and when one may be resumed."""
