"""Vocabularies: rows aligned by token, and the tokenizer files that go with them."""
