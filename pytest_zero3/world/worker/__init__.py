"""What runs below the controller: torchrun (`agent`), a `host` per rank, and each host's child.

A host starts one child per job and passes its messages on (`relay`). The child's own code is the
module that the controller names: `plugin.collector` for a test, `script.rank.main` for a script.
"""
