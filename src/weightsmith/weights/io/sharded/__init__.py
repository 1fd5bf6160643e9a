"""Training checkpoints that several ranks wrote, joined lazily."""
