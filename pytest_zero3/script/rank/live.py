"""The models that a script has, and their true weights at the moment of a save."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from pytest_zero3 import libraries
from pytest_zero3.errors import Zero3Error
from pytest_zero3.script import moments
from pytest_zero3.script.advice.saves import OWN_STATE_DICT
from pytest_zero3.script.moments import MOST_VALUES, LiveModel, View
from pytest_zero3.script.plan import Plan
from pytest_zero3.script.rank import splits, stand_ins
from pytest_zero3.script.rank.joining import Joined
from pytest_zero3.script.rank.journal import callers, is_projects, mark
from pytest_zero3.script.rank.lending import Lender, digest_of, on_cpu
from pytest_zero3.unsharded import unsharded
from pytest_zero3.weights import partitions
from pytest_zero3.weights.adapters import adapter_weights
from pytest_zero3.weights.base import Spec, Weights
from pytest_zero3.weights.manifest import Manifest, describe, is_model, split_by, unwrap
from pytest_zero3.weights.snapshots import count_parameters

#: The methods by which a model or an engine saves itself.
_SAVERS = ("save_pretrained", "save_checkpoint", "save_16bit_model")
_TIED = re.compile(r"tied_modules\.")


def _is_small(model: Any) -> bool:
    return count_parameters(model) <= MOST_VALUES


def _worth_copying(model: Any) -> dict[str, Any]:
    """The parameters and buffers whose values a save is held to."""
    tensors = dict(model.named_parameters(remove_duplicate=False))
    if _is_small(model):
        tensors |= dict(model.named_buffers(remove_duplicate=False))
    elif count_parameters(model, trainable_only=True) <= MOST_VALUES:
        tensors = {name: each for name, each in tensors.items() if each.requires_grad}
    else:
        return {}
    return {name: each for name, each in tensors.items() if not each.is_meta}


def _trained_digest(model: Any) -> str:
    trained = (each for each in _worth_copying(model).values() if each.requires_grad)
    return digest_of(dict(enumerate(map(partitions.local_values, trained))))


def describe_traits(model: Any) -> None:
    """Tell the controller what kind of model this is, for telling known bugs apart."""
    words = {type(module).__name__ for module in model.modules()}
    configs = getattr(model, "peft_config", None)
    for config in configs.values() if isinstance(configs, dict) else ():
        words.add(type(config).__name__)
        words.update(name for name, value in vars(config).items() if value and value != "none")
    if isinstance(configs, dict) and len(configs) > 1:
        words.add("several_adapters")
    code = getattr(vars(model).get("state_dict"), "__code__", None)
    if code and is_projects(code.co_filename):
        words.add(OWN_STATE_DICT)
    mark(*sorted(words))


def _reference(model: Any) -> Callable[[], Any]:
    """A small model is kept alive, as the script may be done with it before it is saved."""
    return (lambda: model) if _is_small(model) else weakref.ref(model)


class Models:
    """Every model that this rank has loaded, given to an engine, or asked for its state dict."""

    def __init__(self, plan: Plan) -> None:
        self._lender = Lender(plan.scratch, self._own_partitions)
        self._pid, self._lock = os.getpid(), threading.RLock()
        #: Those that are partitioned are the same, in the same order, on every rank.
        self._partitioned: list[Callable[[], Any]] = []
        self._whole: list[Callable[[], Any]] = []
        #: Those of engines with tensor, pipeline or expert parallelism, likewise.
        self._split: list[Callable[[], Any]] = []
        self._asked: deque[Callable[[], Any]] = deque(maxlen=4)
        #: By id, the digest that each engine's model had before training.
        self._untrained: dict[int, str] = {}
        #: Each partitioned parameter, under every name that it has had.
        self._names: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        #: The ids of the parameters that an engine's optimizer holds.
        self._optimized: set[int] = set()
        self.has_stepped = False
        #: Calls of ``step``, of which each may have changed the weights.
        self.steps = 0

    def add(self, model: Any) -> None:
        model = unwrap(model)
        with self._lock:
            if not any(map(partitions.is_partitioned, model.parameters())):
                self._whole.append(weakref.ref(model))
            else:
                self._partitioned.append(_reference(model))
                self._learn_names()
                self._lender.start()

    def add_engine(self, engine: Any) -> None:
        self.add(model := unwrap(engine.module))
        if splits.note_engine(engine):
            with self._lock:
                self._split.append(_reference(model))
                self._lender.start()
        if getattr(engine, "basic_optimizer", None) is not None:
            self._untrained[id(model)] = _trained_digest(model)
            self._optimized.update(map(id, partitions.optimized(engine)))

    def restoring(self) -> contextlib.AbstractContextManager[None]:
        return self._lender.restoring()

    def add_asked(self, model: Any) -> None:
        self._asked.append(_reference(unwrap(model)))

    def _learn_names(self) -> None:
        for number, reference in enumerate(self._partitioned):
            # The script's own thread may be changing the model.
            with contextlib.suppress(RuntimeError):
                for name, each in (
                    {} if reference() is None else _worth_copying(reference())
                ).items():
                    if partitions.is_partitioned(each):
                        self._names[f"{number}:{name}"] = each

    def _own_partitions(self) -> dict[str, Any]:
        with self._lock:
            self._learn_names()
            named = {k: v for k, v in self._names.items() if partitions.is_partitioned(v)}
        copies = {id(each): on_cpu(partitions.local_values(each)) for each in named.values()}
        return {name: copies[id(each)] for name, each in named.items()} | self._own_parts()

    def _own_parts(self) -> dict[str, Any]:
        models = {f"split {number}": each() for number, each in enumerate(self._split)}
        steps = self.steps
        return {
            name: {"steps": steps, "held": splits.holdings(model, _worth_copying(model))}
            for name, model in models.items()
            if model is not None
        }

    def _joined(self, model: Any, borrow: Callable[[], dict[int, dict[str, Any]]]) -> Joined | None:
        """None where a rank is silent, or has not taken the same steps."""
        number = next(n for n, each in enumerate(self._split) if each() is model)
        others = [lent.get(f"split {number}") for _, lent in sorted(borrow().items())]
        in_step = [each["held"] for each in others if each and each["steps"] == self.steps]
        if len(in_step) < int(os.environ["WORLD_SIZE"]) - 1:
            return None
        return Joined([splits.holdings(model, _worth_copying(model)), *in_step])

    def capture(self) -> str | None:
        """Record the weights that a file written now should hold, and return the record's path."""
        # Training goes on while another thread or process saves, so there is no telling the moment.
        if os.getpid() != self._pid or threading.current_thread() is not threading.main_thread():
            return None
        saver, options = _running_saver()
        if options.get("path_initial_model_for_weight_conversion"):  # It saves other tensors.
            return None
        known = [each() for each in (*self._partitioned, *self._whole, *self._asked)]
        known += [inner for each in known if each is not None for inner in _adapted_parts(each)]
        models = {id(each): each for each in [saver, *known] if each is not None}
        roles = {key: "trained" if key in self._untrained else "other" for key in models}
        if saver is not None:  # It may have been handed the state dict of the model in training.
            roles = {key: role for key, role in roles.items() if role == "trained"}
            roles[id(saver)] = "saver"
        borrow, found = cache(self._lender.borrow), []
        with unsharded() if roles else contextlib.nullcontext():
            for key, role in roles.items():
                record = self._record_split if splits.is_split(models[key]) else self._record
                with contextlib.suppress(Zero3Error):  # As under FSDP.
                    found += record(models[key], role, options, borrow)
        if not found:
            return None
        text = moments.encode(found)
        name = f"{os.environ['RANK']}-{hashlib.sha256(text.encode()).hexdigest()}.json"
        if not (file := self._lender.folder / name).exists():
            file.write_text(text)
        return str(file)

    def _record(
        self, model: Any, role: str, options: dict[str, Any], borrow: Callable[[], Any]
    ) -> list[LiveModel]:
        with _bases_on_disk(model):
            manifest = describe(model)
        tensors = {k: v for k, v in _worth_copying(model).items() if k in manifest.specs}
        whole, gathered = self._values(tensors, borrow)
        gap = "not every rank's partitions could be read" if len(whole) < len(tensors) else None
        return [self._stored(model, manifest, role, options, (whole, gathered), gap)]

    def _record_split(
        self, model: Any, role: str, options: dict[str, Any], borrow: Callable[[], Any]
    ) -> list[LiveModel]:
        # With no data parallelism, a step takes no collective, and another rank may still be in it.
        if not (joined := self._joined(model, borrow) or self._joined(model, self._lender.borrow)):
            return []
        with _bases_on_disk(model):
            own = describe(model, may_be_split=True)
        views: dict[View, dict[str, Any]] = {"own": joined.own(), "whole": joined.whole()}
        views["filed"] = joined.filed()
        found = []
        for view, tensors in views.items():
            specs = {key: Spec.of(each) for key, each in tensors.items()}
            ties = {key: names for key, names in own.ties.items() if specs.keys() >= set(names)}
            adapters = {} if view == "filed" else own.adapters
            manifest = replace(own, specs=specs, ties=ties, adapters=adapters)
            known = {key: each for key, each in tensors.items() if not each.is_meta}
            is_lost = len(known) < len(tensors) and _is_small(model)
            gap = "it is not known how the ranks' slices fit together" if is_lost else None
            made = self._stored(model, manifest, role, options, (known, {}), gap)
            if view == "filed":
                left_out = [*joined.frozen()] if made.excluded else []
                # A pipeline files a tied layer under its numbers, and lists it only if it trains.
                made = replace(made, excluded=[*left_out, *filter(_TIED.match, specs)])
            elsewhere = [key for key, spec in specs.items() if own.specs.get(key) != spec]
            found.append(replace(made, view=view, elsewhere=elsewhere, scheme=split_by(model)))
        return found

    def _stored(
        self,
        model: Any,
        manifest: Manifest,
        role: str,
        options: dict[str, Any],
        values: tuple[dict[str, Any], dict[str, Any]],
        gap: str | None,
    ) -> LiveModel:
        whole, gathered = values
        if not gap and len(whole) < len(manifest.specs):
            too_large = f"the model has over {MOST_VALUES:,} parameters"
            gap = "the model is on the meta device" if _is_small(model) else too_large
        content = {"whole": whole, "gathered": gathered, **_adapters(model, manifest, whole)}
        if (file := self._lender.store(content)) is None:
            gap = "the script saves more often than there is room to record"
        frozen = [
            k for k, v in model.named_parameters(remove_duplicate=False) if not v.requires_grad
        ]
        trained = [k for k, v in model.named_parameters() if id(v) in self._optimized]
        before = self._untrained.get(id(model))
        is_untrained = bool(before) and before == _trained_digest(model)
        if is_untrained and "tag" in options and libraries.satisfied("deepspeed<0.13.2"):
            file, gap = None, "this deepspeed decays the optimizer's copy before the first step"
        return LiveModel(
            manifest,
            role,
            excluded=frozen if options.get("exclude_frozen_parameters") else [],
            trained=[key for key in trained if key not in frozen] if self.has_stepped else [],
            has_extras=any(type(each).__name__ != "Parameter" for each in model.parameters()),
            is_unmoved=self.has_stepped and is_untrained,
            values=file,
            gap=gap,
            frozen=frozen,
            persists={
                key: not partitions.is_released_between_steps(each)
                for key, each in model.named_parameters(remove_duplicate=False)
                if partitions.is_partitioned(each)
            },
        )

    def _values(
        self, tensors: dict[str, Any], borrow: Callable[[], dict[int, dict[str, Any]]]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Each tensor put together from its partitions, and the gathered ones that differ."""
        with self._lock:
            self._learn_names()
            aliases: dict[int, list[str]] = {}
            for alias, each in self._names.items():
                aliases.setdefault(id(each), []).insert(0, alias)
        copies: dict[int, Any] = {}
        for each in {id(each): each for each in tensors.values()}.values():
            if not partitions.is_partitioned(each):
                copies[id(each)] = on_cpu(each)
            elif (made := _assemble(each, aliases.get(id(each), []), borrow)) is not None:
                copies[id(each)] = made
        whole = {name: copies[id(each)] for name, each in tensors.items() if id(each) in copies}
        gathered = {
            name: copy
            for name, each in tensors.items()
            if name in whole and partitions.is_partitioned(each) and each.shape == whole[name].shape
            if not (copy := on_cpu(each)).equal(whole[name])
        }
        return whole, gathered


def _assemble(
    parameter: Any, aliases: list[str], borrow: Callable[[], dict[int, dict[str, Any]]]
) -> Any:
    """A partitioned parameter's whole value, or None if a partition is missing or not in memory."""
    torch = sys.modules["torch"]
    ranks = torch.distributed.get_process_group_ranks(
        partitions.group_of(parameter) or torch.distributed.group.WORLD
    )
    own, pieces = on_cpu(partitions.local_values(parameter)), []
    for rank, (start, stop) in zip(ranks, partitions.regions(parameter), strict=True):
        piece = own
        if rank != int(os.environ["RANK"]):
            lent = borrow().get(rank, {})
            piece = next((lent[alias] for alias in aliases if alias in lent), None)
        if piece is None or piece.shape != own.shape or piece.numel() < stop - start:
            return None
        pieces.append(piece.reshape(-1)[: stop - start])
    whole = torch.cat(pieces).view(partitions.whole_shape(parameter))
    # ZeRO++ keeps partitions quantized.
    return whole if whole.is_floating_point() or not parameter.is_floating_point() else None


def _adapters(model: Any, manifest: Manifest, whole: dict[str, Any]) -> dict[str, Any]:
    """Each adapter's tensors under their saved keys, as far as their values are known."""
    known = Weights("snapshot", {key: manifest.specs[key] for key in whole}, whole.__getitem__)
    tensors, computed = {}, {}
    for name, keys in manifest.adapters.items():
        sources = {saved: live for saved, live in keys.sources.items() if live in whole}
        if set(keys.sources) - set(sources) <= set(keys.optional):
            made = adapter_weights(model, name, replace(keys, sources=sources), known)
            tensors[name] = {key: value.detach() for key, value in made.items()}
            computed[name] = sorted(made.computed)
    return {"adapters": tensors, "computed": computed}


def _adapted_parts(model: Any) -> list[Any]:
    """The peft models inside a module of the script's, whose adapters are saved by themselves."""
    kind = getattr(sys.modules.get("peft"), "PeftModel", ())
    return [each for each in model.modules() if isinstance(each, kind)]


def _running_saver() -> tuple[Any, dict[str, Any]]:
    """The model whose own method is saving it, if any, and that method's arguments."""
    for _, frame in callers():
        if frame.f_code.co_name in _SAVERS and is_model(model := frame.f_locals.get("self")):
            return unwrap(model), dict(frame.f_locals)
    return None, {}


@contextlib.contextmanager
def _bases_on_disk(model: Any) -> Iterator[None]:
    """Have adapters name the folder of a stand-in, whose config tells whether it was resized."""
    configs = getattr(model, "peft_config", None)
    with contextlib.ExitStack() as stack:
        for config in configs.values() if isinstance(configs, dict) else ():
            name = getattr(config, "base_model_name_or_path", None)
            if folder := stand_ins.folders.get(str(name)):
                stack.callback(setattr, config, "base_model_name_or_path", name)
                config.base_model_name_or_path = folder
        yield
