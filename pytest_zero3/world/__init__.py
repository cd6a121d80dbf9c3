"""Starting worlds and watching them. Nothing here knows pytest, DeepSpeed or scripts.

The modules at this level run in the controller, which is the user's own process. `launcher` starts
a `torchrun` and gives it jobs, and a `job` listens to the ranks until it is over. `worker` holds
what torchrun starts, and `messages` is the protocol between all of them.
"""
