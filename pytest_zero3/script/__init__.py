"""Running other people's scripts, for ``zero3 run``, ``zero3 bisect --script`` and ``zero_launch``.

All three parse a `command`, have `launch` say what it starts, and call `run.run_script`. That
writes a `plan` for the ranks, starts a world, checks what was `loaded`, `written` and `saved`, and
reaches one `verdict`, with a `diagnosis`. `rank` is what changes around the script in each rank,
and `safety` keeps a tiny run from doing harm.
"""
