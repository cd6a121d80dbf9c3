"""Puts a later release's version of some functions into a module of an earlier one."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterator, Sequence

Function = ast.FunctionDef | ast.AsyncFunctionDef
Scope = ast.Module | ast.ClassDef


def _statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Also those under ``if``, ``with`` and ``try``, but not in an ``except``."""
    for each in body:
        if isinstance(each, ast.If | ast.With | ast.Try):
            yield from _statements([*each.body, *getattr(each, "orelse", ())])
        elif isinstance(each, ast.Import | ast.ImportFrom):
            for alias in each.names:
                (single := copy.copy(each)).names = [alias]
                yield single
        else:
            yield each


def _bound(statement: ast.stmt) -> str | None:
    """The name that it defines. A property's setter is told from its getter."""
    if isinstance(statement, Function):
        kinds = [each.attr for each in statement.decorator_list if isinstance(each, ast.Attribute)]
        return statement.name + ".setter" * ("setter" in kinds)
    if isinstance(statement, ast.ClassDef):
        return statement.name
    if isinstance(statement, ast.Import | ast.ImportFrom):
        name = statement.names[0].asname or statement.names[0].name
        return None if name == "*" or getattr(statement, "module", "") == "__future__" else name
    target = getattr(statement, "targets", [getattr(statement, "target", None)])[0]
    is_set = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value
    return target.id if is_set and isinstance(target, ast.Name) else None


def _definitions(scope: Scope) -> dict[str, ast.stmt]:
    return {name: each for each in _statements(scope.body) if (name := _bound(each))}


def _scopes(old: Scope, new: Scope, prefix: str = "") -> Iterator[tuple[str, Scope, Scope]]:
    """The module, and each class that both releases have."""
    yield prefix, old, new
    later = _definitions(new)
    for name, each in _definitions(old).items():
        if isinstance(each, ast.ClassDef) and isinstance(other := later.get(name), ast.ClassDef):
            yield from _scopes(each, other, f"{prefix}{name}.")


def _arguments(function: Function) -> ast.arguments:
    """Without annotations, which may name what the earlier release lacks."""
    arguments = copy.deepcopy(function.args)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return arguments


def _code(function: Function) -> list[ast.stmt]:
    return function.body[ast.get_docstring(function, clean=False) is not None :]


def _behaviour(function: Function) -> list[str]:
    return [ast.dump(each) for each in (_arguments(function), *_code(function))]


def changed(old: ast.Module, new: ast.Module) -> dict[str, tuple[Function, Function]]:
    """By qualified name, the functions that differ by more than comments and annotations."""
    found = {}
    for prefix, earlier, later in _scopes(old, new):
        others = _definitions(later)
        for name, each in _definitions(earlier).items():
            other = others.get(name)
            if isinstance(each, Function) and isinstance(other, Function):
                found[prefix + name] = each, other
    return {name: (a, b) for name, (a, b) in found.items() if _behaviour(a) != _behaviour(b)}


def _attempted(statement: ast.stmt) -> ast.stmt:
    if isinstance(statement, ast.AnnAssign):  # Its type may be new too, and not yet defined.
        statement.annotation = ast.copy_location(ast.Name("object", ast.Load()), statement)
    attempt = ast.parse("try: pass\nexcept Exception: pass").body[0]
    assert isinstance(attempt, ast.Try)
    attempt.body = [statement]
    return attempt


def splice(
    old: ast.Module, new: ast.Module, is_taken: Callable[[str], bool], opening: Callable[[str], str]
) -> None:
    """Change ``old``. Each function that differs begins with the statement ``opening(name)``.

    All that is only in ``new`` is added where it can be, as a function that is taken may need it.
    """
    for name, (function, later) in changed(old, new).items():
        docstring = function.body[: len(function.body) - len(_code(function))]
        if is_taken(name):
            function.args = _arguments(later)
        code = _code(later if is_taken(name) else function)
        function.body = [*docstring, *ast.parse(opening(name)).body, *code]
    for _, earlier, later_scope in list(_scopes(old, new)):
        known = _definitions(earlier)
        added = (each for name, each in _definitions(later_scope).items() if name not in known)
        # A new field of a dataclass would change its arguments.
        is_decorated = isinstance(earlier, ast.ClassDef) and earlier.decorator_list
        earlier.body += [
            _attempted(e) for e in added if isinstance(e, Function) or not is_decorated
        ]
