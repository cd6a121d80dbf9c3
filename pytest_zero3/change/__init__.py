"""Judges a checkout against its merge base: what it breaks, what it fixes, and what failed before.

`sides` finds and runs the two, `sorting` compares their outcomes, and `render` words the result.
"""
