"""Applies a registered patch when its library is imported, and notices a target that has moved."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from typing import Any

from wrapt import register_post_import_hook, wrap_function_wrapper

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.patching.registry import PATCHES, Patch

#: As in wrapt, it gets the original, the instance or class that it is bound to, and the arguments.
Wrapper = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
#: It gets a module and the names of the patch's targets in it.
Editor = Callable[[Any, list[str]], None]

#: Called with each patch as it is applied, and with the message about each missing target.
on_applied: list[Callable[[Patch], None]] = []
on_missing: list[Callable[[str], None]] = []

_applied: dict[str, Patch] = {}
_missing: list[str] = []
_switched_off: set[str] = set()


def has_target(module: Any, name: str) -> bool:
    try:
        functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        return False
    return True


def _has_module(package: Any, name: str) -> bool:
    """Look for a submodule's file without importing it."""
    folders = list(getattr(package, "__path__", ()))
    for part in name.split(".")[1:]:
        if not (spec := PathFinder.find_spec(part, folders)):
            return False
        folders = list(spec.submodule_search_locations or ())
    return True


def _report_missing(patch: Patch, target: str) -> None:
    library = target.replace(":", ".").partition(".")[0]
    installed = " ".join(filter(None, [library, libraries.version(library)]))
    message = (
        f"pytest-zero3's patch '{patch.name}' needs {target}, which {installed} lacks; "
        f"upgrade pytest-zero3, or use another release of {library}"
    )
    # Also remembered, as the code that imports a library may catch the error.
    _missing.append(message)
    for listener in on_missing:
        listener(message)
    raise Zero3Error(message)


def _register(patch: Patch, module_name: str, names: list[str], editor: Editor) -> None:
    def apply(module: Any) -> None:
        if not patch.applies():
            return
        for name in names:
            if not has_target(module, name):
                if not patch.needs_targets():
                    return
                _report_missing(patch, f"{module_name}:{name}")
        editor(module, names)
        _applied[patch.name] = patch
        for listener in on_applied:
            listener(patch)

    def require_module(package: Any) -> None:
        # A module that is gone would never be imported. A package without a version is not the
        # library but a folder of the user's, such as "datasets".
        is_library = "__version__" in vars(package)
        is_due = is_library and patch.applies() and patch.needs_targets()
        if is_due and not _has_module(package, module_name):
            _report_missing(patch, module_name)

    register_post_import_hook(apply, module_name)
    if "." in module_name:
        register_post_import_hook(require_module, module_name.partition(".")[0])


def edit(name: str) -> Callable[[Editor], Editor]:
    """Decorate a function that changes each module of this patch, once that is imported."""

    def register(editor: Editor) -> Editor:
        for module, names in PATCHES[name].by_module().items():
            _register(PATCHES[name], module, names, editor)
        return editor

    return register


def _around_classmethod(original: Any, wrapper: Wrapper) -> Any:
    """A real function. Frameworks patch these through ``__func__``, which would bypass wrapt."""

    @functools.wraps(original)
    def call(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(original.__get__(cls), cls, args, kwargs)

    return classmethod(call)


def wrap(name: str) -> Callable[[Wrapper], Wrapper]:
    """Decorate a function that is called in place of each target of this patch.

    Of two patches on one target, the one that is attached later is called first.
    """

    def register(wrapper: Wrapper) -> Wrapper:
        @edit(name)
        def wrap_each(module: Any, names: list[str]) -> None:
            for each in names:
                *owners, last = each.split(".")
                owner = functools.reduce(getattr, owners, module)
                if isinstance(method := inspect.getattr_static(owner, last, None), classmethod):
                    setattr(owner, last, _around_classmethod(method.__func__, wrapper))
                else:
                    wrap_function_wrapper(module, each, wrapper)

        return wrapper

    return register


def require_targets() -> None:
    """Raise if any patch in this process has found its target missing."""
    __tracebackhide__ = True
    if _missing:
        raise Zero3Error(_missing[0])


def switch_off(names: Iterable[str]) -> None:
    """Disable shims, for the test of the very bug that one avoids."""
    allowed = [patch.name for patch in PATCHES.values() if patch.can_be_switched_off]
    for name in names:
        if name not in allowed:
            raise Zero3Error(
                f"zero_without_shim: {name!r} cannot be switched off; use {' or '.join(allowed)}"
            )
        _switched_off.add(name)


def is_switched_off(name: str) -> bool:
    return name in _switched_off


def shims_in_force() -> dict[str, str]:
    """The name and the reason of each."""
    return {
        name: patch.reason
        for name, patch in _applied.items()
        if patch.is_shim and name not in _switched_off
    }
