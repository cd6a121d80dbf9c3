"""Tiny, seeded, offline models, with a tokenizer and batches to match."""
