"""The scenarios that ``--zero-sweep`` adds: one for each entry of the libraries' own registries."""
