"""What a rank changes around a script that was written for GPUs and a large model.

`main` runs the script. The other modules hold the code of the patches in `patching.registry`, one
file for each library, and tell the `journal` what they changed. None touches how weights are
gathered or saved.
"""
