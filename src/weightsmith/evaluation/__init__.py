"""Scoring models on named tasks, and telling a win from noise."""
