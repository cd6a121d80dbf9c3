"""Find the release or commit that broke, or fixed, a test.

`search` is pure. `probe` runs the tests on one release or commit, `verdict` judges what it saw, and
`log` remembers it. `ends` reads what the user asked for, and `driver` ties them together.
"""
