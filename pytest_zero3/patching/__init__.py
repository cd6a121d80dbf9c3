"""All that pytest-zero3 changes in other libraries goes through this package.

`registry` lists every patch. `wrap` and `edit` attach the code of one, which takes effect when its
library is imported. `shims` has the code of those that let a library run on a CPU.
"""

from pytest_zero3.patching.apply import edit, is_switched_off, wrap

__all__ = ["edit", "is_switched_off", "wrap"]
