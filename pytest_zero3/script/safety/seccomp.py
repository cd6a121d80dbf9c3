"""Linux's seccomp notifications: chosen system calls wait until a thread of ours has seen them.

See seccomp_unotify(2). This guards against accidents. It is no sandbox for hostile code.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import platform
import queue
import re
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass

#: The numbers of system calls on x86-64 and on arm64, which lacks the older ones.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "creat": (85, None), "openat": (257, 56), "openat2": (437, 437),
    "truncate": (76, 45), "ftruncate": (77, 46), "fallocate": (285, 47),
    "unlink": (87, None), "unlinkat": (263, 35), "mkdir": (83, None), "mkdirat": (258, 34),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276),
    "link": (86, None), "linkat": (265, 37), "symlink": (88, None), "symlinkat": (266, 36),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452),
    "chown": (92, None), "lchown": (94, None), "fchown": (93, 55), "fchownat": (260, 54),
    "utimensat": (280, 88), "connect": (42, 203),
    "io_uring_setup": (425, 425), "seccomp": (317, 277),
}  # fmt: skip
#: Each machine's column in that table, and its AUDIT_ARCH value.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_NO_NEW_PRIVS, _SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE = 38, 1, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_REQUEST, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _PATH_MAX = -100, 4096


class Unavailable(Exception):
    """This system cannot do it. The message says why."""


@dataclass(frozen=True)
class Call:
    """A system call that is waiting for its answer."""

    name: str
    pid: int
    args: tuple[int, ...]

    def read(self, index: int, size: int) -> bytes:
        """Up to ``size`` bytes from where an argument points."""
        with open(f"/proc/{self.pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, self.args[index])

    def path(self, name: int | None, folder: int | None = None) -> str:
        """The absolute path meant by the arguments at these places: a string and a descriptor."""
        descriptor = _AT_FDCWD if folder is None else ctypes.c_int(self.args[folder]).value
        raw = self.read(name, _PATH_MAX) if name is not None and self.args[name] else b""
        if (text := os.fsdecode(raw.partition(b"\0")[0])).startswith("/"):
            text = re.sub(r"^/proc/(thread-)?self(?=/)|^/dev(?=/fd/)", f"/proc/{self.pid}", text)
            streams = {"/dev/stdout": 1, "/dev/stderr": 2}
            return f"/proc/{self.pid}/fd/{streams[text]}" if text in streams else text
        base = f"/proc/{self.pid}/" + ("cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}")
        return f"{base}/{text}" if text else base


def _program(numbers: Mapping[int, tuple[int, int] | None], machine: int) -> bytes:
    """The filter, in classic BPF. Its input is a number, an architecture and six arguments."""
    code = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, machine), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number, condition in numbers.items():
        body = [(_RETURN, 0, 0, _NOTIFY)]
        if condition:
            index, bits = condition
            test = [(_LOAD, 0, 0, 16 + 8 * index), (_IF_ANY_BIT, 0, 1, bits)]
            body = [*test, *body, (_RETURN, 0, 0, _ALLOW)]
        code += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *each) for each in [*code, (_RETURN, 0, 0, _ALLOW)])


def _check_system() -> None:
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if sys.platform != "linux" or platform.machine() not in _MACHINES or release < (5, 5):
        raise Unavailable("that needs Linux 5.5 or later on x86-64 or arm64")
    with subprocess.Popen(["/bin/sh"], stdin=subprocess.PIPE) as child:
        try:
            open(f"/proc/{child.pid}/mem", "rb").close()
        except OSError:
            raise Unavailable("this system keeps a process from reading its children") from None


def _serve(listener: int, names: Mapping[int, str], answer: Callable[[Call], int]) -> None:
    while True:
        request = bytearray(_REQUEST.size)
        try:
            fcntl.ioctl(listener, _RECEIVE, request)
            ident, pid, _, number, _, _, *args = _REQUEST.unpack(request)
            error = answer(Call(names[number], pid, tuple(args)))
            fcntl.ioctl(
                listener, _SEND, _RESPONSE.pack(ident, 0, -error, 0 if error else _CONTINUE)
            )
        except OSError as problem:
            if problem.errno not in (errno.ENOENT, errno.EINTR):  # The caller got a signal.
                raise


def watch(calls: Mapping[str, tuple[int, int] | None], answer: Callable[[Call], int]) -> None:
    """From now on, put these calls of this thread and of all that it starts before ``answer``.

    A call's value is None, or the place of an argument and the bits of which it must have one.
    ``answer`` returns 0 to let the call go ahead, or the errno with which it fails.
    """
    _check_system()
    column, machine = _MACHINES[platform.machine()]
    names = {number: name for name in calls if (number := _NUMBERS[name][column]) is not None}
    listeners: queue.Queue[int] = queue.Queue()

    def serve() -> None:
        if (listener := listeners.get()) >= 0:
            try:
                _serve(listener, names, answer)
            finally:
                os.close(listener)  # so that calls fail, and do not wait for ever

    # Started first, as a thread inherits the filter, and this one must not wait for itself.
    threading.Thread(target=serve, name="pytest-zero3 seccomp", daemon=True).start()
    code = _program({number: calls[name] for number, name in names.items()}, machine)
    buffer = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    listener = libc.syscall(_NUMBERS["seccomp"][column], _SET_MODE_FILTER, _NEW_LISTENER, program)
    listeners.put(listener)
    if listener < 0:
        raise Unavailable(f"seccomp is refused here ({os.strerror(ctypes.get_errno())})")
