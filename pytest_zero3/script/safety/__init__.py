"""Keeps a tiny run from changing older files or the Hub. docs/safety.md has the rules."""
