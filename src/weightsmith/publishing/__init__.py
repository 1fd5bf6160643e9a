"""Uploading a model to the Hugging Face Hub, with its card."""
