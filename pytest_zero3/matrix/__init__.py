"""``zero3 matrix``: the same tests on several stacks, and the grid of their outcomes.

`run` tests one stack and `results` stores what it found. `grid` arranges that for the four
renderers: `terminal`, `markdown`, `page` and `picture`.
"""
