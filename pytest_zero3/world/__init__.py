"""Worlds: a controller, a torchrun, one host per rank, and a child of each host per job.

The controller's side is ``pool``, ``torchrun``, ``job``, ``merge`` and ``explain``. The ranks'
side is ``agent``, ``host``, ``relay``, ``collector``, ``rank`` and ``script``.
"""
