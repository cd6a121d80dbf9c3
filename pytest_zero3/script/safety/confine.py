"""Holds native code, and the programs that a tiny run starts, to the rules of `guard`.

This runs in the host, which as their ancestor may read the arguments of their system calls.
"""

from __future__ import annotations

import errno
import os
import socket
from pathlib import Path

from pytest_zero3.errors import Zero3Error
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.safety import connections, seccomp
from pytest_zero3.script.safety.guard import Guard
from pytest_zero3.script.safety.ledger import Ledger
from pytest_zero3.world.messages import ScriptOrder

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR = 0x100, 0x200
_RENAME_NOREPLACE, _RENAME_EXCHANGE = 1, 2

#: For each system call, what it does and where its paths are: the places of the argument with the
#: name, and of the one with the descriptor that the name is relative to.
_CALLS: dict[str, tuple[str, list[tuple[int | None, int | None]]]] = {
    "open": ("open", [(0, None)]),
    "creat": ("open", [(0, None)]),
    **dict.fromkeys(["openat", "openat2"], ("open", [(1, 0)])),
    **dict.fromkeys(["truncate", "chmod", "chown", "lchown"], ("change", [(0, None)])),
    **dict.fromkeys(["ftruncate", "fallocate", "fchmod", "fchown"], ("change", [(None, 0)])),
    **dict.fromkeys(["fchmodat", "fchmodat2", "fchownat", "utimensat"], ("change", [(1, 0)])),
    "unlink": ("remove", [(0, None)]),
    "unlinkat": ("remove", [(1, 0)]),
    "rename": ("move", [(0, None), (1, None)]),
    **dict.fromkeys(["renameat", "renameat2"], ("move", [(1, 0), (3, 2)])),
    "link": ("link", [(0, None), (1, None)]),
    "linkat": ("link", [(1, 0), (3, 2)]),
    "mkdir": ("create", [(0, None)]),
    "mkdirat": ("create", [(1, 0)]),
    "symlink": ("create", [(1, None)]),
    "symlinkat": ("create", [(2, 1)]),
}
#: The place of the argument with the flags, where they decide whether a link is followed.
_LINK_FLAGS = {"fchmodat2": 3, "fchownat": 4, "utimensat": 3}


def _open_flags(call: seccomp.Call) -> int:
    if call.name == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC
    if call.name == "openat2":
        return int.from_bytes(call.read(2, 8), "little")
    return call.args[1 if call.name == "open" else 2]


def _check_files(guard: Guard, call: seccomp.Call) -> None:
    action, places = _CALLS[call.name]
    paths = [call.path(*place) for place in places]
    if action == "open":
        if (flags := _open_flags(call)) & _WRITING:
            guard.write(paths[0], flags)
    elif action == "change":
        flags = call.args[_LINK_FLAGS[call.name]] if call.name in _LINK_FLAGS else 0
        on_link = call.name == "lchown" or flags & _AT_SYMLINK_NOFOLLOW
        if not (on_link and os.path.islink(paths[0])):
            guard.write(paths[0], os.O_WRONLY)
    elif call.name == "renameat2" and call.args[4] & _RENAME_EXCHANGE:
        guard.remove(paths[0])
        guard.remove(paths[1])
    elif call.name == "renameat2" and call.args[4] & _RENAME_NOREPLACE:
        if not os.path.lexists(paths[1]):  # Otherwise it fails, and changes nothing.
            guard.move(*paths)
    # Only an empty folder can be removed, and that loses nothing.
    elif not (call.name == "unlinkat" and call.args[2] & _AT_REMOVEDIR):
        getattr(guard, action)(*paths)


def _check_connection(ledger: Ledger, call: seccomp.Call) -> None:
    address = call.read(1, 24)
    family = int.from_bytes(address[:2], "little")
    if family not in (socket.AF_INET, socket.AF_INET6) or connections.is_screened(call.pid, ledger):
        return
    host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
    if connections.leads_to_hub(host.removeprefix("::ffff:"), int.from_bytes(address[2:4], "big")):
        program = Path(f"/proc/{call.pid}/exe").readlink().name
        message = (
            f"{program} may not reach the Hub in a tiny run, as it could change a repository; "
            "fetch what it needs beforehand, or take that line out of the script"
        )
        ledger.refuse(message)
        raise Zero3Error(message)


def prepare(order: ScriptOrder) -> str | None:
    """Confine all that this thread starts from now on. Where it cannot, say so in a sentence."""
    plan = Plan.load(order["plan"])
    os.environ.update(order["env"])  # which may name caches and a Hub
    ledger = Ledger(plan.scratch)
    guard = Guard(ledger, plan.cwd)

    def answer(call: seccomp.Call) -> int:
        if call.name == "io_uring_setup":  # Its requests would pass unseen. Programs do without.
            return errno.ENOSYS
        try:
            if call.name == "connect":
                _check_connection(ledger, call)
            else:
                _check_files(guard, call)
        except Zero3Error:
            return errno.EACCES
        except OSError as error:  # What cannot be checked does not go ahead.
            return error.errno or errno.EACCES
        return 0

    calls: dict[str, tuple[int, int] | None] = dict.fromkeys([*_CALLS, "connect", "io_uring_setup"])
    try:
        seccomp.watch(calls | {"open": (1, _WRITING), "openat": (2, _WRITING)}, answer)
    except seccomp.Unavailable as reason:
        return f"other programs and native code are not kept from changing files, as {reason}"
    return None
