"""Which modules a child has imported, found without a walk over all of its host's.

To read an object is to write its reference count, so such a walk would make a forked child copy
thousands of pages. The host leaves a bookmark in ``sys.modules``, which keeps its order.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import takewhile

from pytest_zero3.world.messages import Imported

#: What `packages` found up to the bookmark, and the size of ``sys.modules`` then.
_noted: dict[str, Imported] = {}
_size = 0


def _describe(names: Iterable[str]) -> dict[str, Imported]:
    found: dict[str, Imported] = {}
    for name in names:
        if "." in name or name.startswith("__") or name in sys.stdlib_module_names:
            continue
        # Not getattr, which would wake lazy modules.
        fields = getattr(sys.modules.get(name), "__dict__", {})
        if isinstance(path := fields.get("__file__"), str):
            version = fields.get("__version__") or fields.get("_objects", {}).get("__version__")
            found[name] = {"version": str(version) if version else None, "path": path}
    return found


def bookmark() -> None:
    """Note what is imported so far. This module's own entry, moved to the end, is the bookmark."""
    global _size
    if _size != len(sys.modules):
        _noted.update(_describe(since_bookmark()))
        sys.modules[__name__] = sys.modules.pop(__name__)
        _size = len(sys.modules)


def since_bookmark() -> list[str]:
    """The modules imported since `bookmark`, in order. Without one, all."""
    if not _size:
        return list(sys.modules)
    # One call into C, so that no other thread's import changes the dictionary meanwhile.
    return list(takewhile(__name__.__ne__, reversed(sys.modules)))[::-1]


def packages() -> dict[str, Imported]:
    """The version and the file of each top-level module outside the standard library."""
    return _noted | _describe(since_bookmark())
