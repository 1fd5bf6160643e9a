"""From a recipe to a lazy, merged checkpoint."""
