"""Find the release or commit that broke, or fixed, a test.

`ends` reads what the user asked for, and `driver` narrows it down with the pure `search`. For each
release or commit, `probe` installs it and runs one of the `subjects`. `classifier` calls the result
good, bad or unknown by the rules in `verdict`, and `log` remembers it.
"""
