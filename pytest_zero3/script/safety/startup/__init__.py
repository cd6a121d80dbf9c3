"""This folder is on the ``PYTHONPATH`` of a tiny run's programs, so it holds nothing else."""
