"""Version stacks, and the matrix that runs tests on them.

A `spec.Stack` is read from a file (`files`), resolved to exact versions (`resolve`) and built into
a cached environment (`environment`). `runner` runs pytest there, and `matrix` does so for many.
"""
