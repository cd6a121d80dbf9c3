"""The classes and functions that a torch file names, found without unpickling it."""

from __future__ import annotations

import pickletools
import zipfile
from pathlib import Path
from typing import IO, Any

_MARK = object()
#: Protocol 2 writes Python 2's names, which torch maps back.
_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_BUILTINS = {"xrange": "range", "unicode": "str", "long": "int"}
_FILLS = {"SETITEM": dict, "SETITEMS": dict, "APPEND": list, "APPENDS": list}

Names = dict[str, type | None]


def pickled_names(path: Path) -> Names:
    """Each name, with ``dict`` or ``list`` if the file fills its instances like one.

    Raises ``ValueError`` if a pickle is corrupt or cut short.
    """
    names: Names = {}
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith("/data.pkl"):
                    # torch may have written no checksum, and zipfile would then object.
                    entry.CRC = None  # type: ignore[assignment]
                    with archive.open(entry) as file:
                        _scan(file, names)
    else:  # The format before zip archives has three small pickles ahead of the content.
        with open(path, "rb") as file:
            for _ in range(4):
                _scan(file, names)
    return names


def _scan(file: IO[bytes], names: Names) -> None:
    """Follow the stack. Each item is the name that made it, or None."""
    stack: list[Any] = []
    memo: dict[Any, Any] = {}
    try:
        for code, argument, _ in pickletools.genops(file):
            if code.name == "GLOBAL":
                stack.append(full_name(*str(argument).split(" ", 1)))
                names.setdefault(stack[-1], None)
            elif code.name == "MARK":
                stack.append(_MARK)
            elif code.name.endswith("PUT"):
                memo[argument] = stack[-1]
            elif code.name.endswith("GET"):
                stack.append(memo.get(argument))
            else:
                subject = _pop_operands(stack, code.stack_before)
                if code.name in _FILLS and subject in names:
                    names[subject] = _FILLS[code.name]
                keeps = code.name in (*_FILLS, "BUILD", "NEWOBJ", "REDUCE")
                stack += [subject if keeps else None] * len(code.stack_after)
    except (IndexError, OverflowError, MemoryError) as error:
        raise ValueError(f"a corrupt pickle ({type(error).__name__})") from None


def _pop_operands(stack: list[Any], operands: list[Any]) -> Any:
    """Take an opcode's operands off the stack, and return the first of them."""
    count = len(operands)
    if pickletools.markobject in operands:
        count = operands.index(pickletools.markobject)
        while stack.pop() is not _MARK:
            pass
    popped = [stack.pop() for _ in range(count)]
    return popped[-1] if popped else None


def full_name(module: str, name: str) -> str:
    module = _MODULES.get(module, module)
    return f"{module}.{_BUILTINS.get(name, name) if module == 'builtins' else name}"
