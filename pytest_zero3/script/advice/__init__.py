"""Causes and fixes that fit the script, the config and the versions at hand.

Nothing here decides a verdict. The causes of hangs are in `world.explain`, as tests share them.
"""
