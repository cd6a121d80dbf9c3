"""Stacks: sets of library versions, and the environments that are built from them.

A `spec.Stack` is read from a file (`files`), resolved to exact versions (`resolve`) and built into
a cached environment (`environment`). `runner` runs pytest there.
"""
