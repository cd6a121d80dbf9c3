"""Running other people's scripts, for ``zero3 run``, ``zero3 bisect --script`` and ``zero_launch``.

All three call `run.run_script`. It writes a `plan` for the ranks, starts a world, checks what was
`written` and `saved`, and reaches one `verdict`. `rank` is what changes around the script in each
rank, and `safety` keeps a tiny run from doing harm.
"""
