"""The pytest entry point: hooks and options only."""
