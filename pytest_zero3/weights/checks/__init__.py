"""The checks. Each takes ``Weights`` and returns findings; none knows about files."""
