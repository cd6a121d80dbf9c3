"""Compares values with a reference, one pair of tensors at a time, and says how they differ."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from pytest_zero3.errors import Zero3Error
from pytest_zero3.weights.base import FLOATS, Spec, Weights
from pytest_zero3.weights.checks.keys import Pairs
from pytest_zero3.weights.checks.scan import CHUNK, Progress, chunks, dense
from pytest_zero3.weights.findings import Finding, Tally
from pytest_zero3.weights.peft_names import STARTS_CONSTANT
from pytest_zero3.weights.stored import Stored

if TYPE_CHECKING:
    from torch import Tensor

_WORLD_SIZES = (*range(2, 9), 12, *range(16, 257, 8), 512, 1024)
_STARTS_CONSTANT = re.compile(rf"bias$|norm|(^|\.)ln_|{STARTS_CONSTANT}", re.IGNORECASE)


@dataclass(frozen=True)
class Tolerance:
    rtol: float = 0
    atol: float = 0

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise Zero3Error(f"{name} is {value!r}; give a finite number, 0 or more")


class Difference(NamedTuple):
    """All that is kept of a pair that differs."""

    expected: str
    found: str
    digest: bytes | None
    slices: dict[tuple[int, int], float]
    """For each rank and world size whose slice holds every wrong value, how much of it is wrong."""
    code: str
    message: str | None


def compare_values(
    saved: Weights,
    reference: Weights,
    pairs: Pairs,
    tolerance: Tolerance,
    pool: Weights,
    progress: Progress,
) -> list[Finding]:
    """Compare each pair of a saved key and a reference key, within the ``tolerance``.

    A wrong tensor is looked for in ``pool``, in case it is another key's. For an adapter, that is
    the whole model.
    """
    partners: dict[str, list[str]] = {}
    for key, name in pairs:
        if saved.specs[key].numel:
            partners.setdefault(key, []).append(name)
    wrong: dict[str, Difference] = {}
    world_size = saved.world_size or reference.world_size
    for key in progress(list(partners)):
        for name in partners[key]:
            if _is_another_ranks(saved, key, reference, name, tolerance):
                continue
            found, expected = dense(saved[key]), dense(reference[name])
            allowed = (
                with_rounding(tolerance, expected) if name in reference.computed else tolerance
            )
            if unlike := difference(key, found, expected, allowed, world_size):
                wrong[key if key not in wrong and name == partners[key][0] else name] = unlike
            del found, expected

    sources = _sources(saved, pool, wrong, progress)
    # A small tensor fits several world sizes, so the tensors vote.
    votes: Counter[tuple[int, int]] = Counter()
    for each in wrong.values():
        votes.update({place: round(100 * share) for place, share in each.slices.items()})
    tally = Tally()
    for key, each in wrong.items():
        if each.digest in sources:
            source = sources[each.digest]
            if source == key and pool is not reference:
                source = "the adapter that this key names, which is not this folder's"
            tally.add("swapped-values", key, found=f"the values of {source}")
        elif each.slices:
            rank, size = max(each.slices, key=lambda p: (p[1] == world_size, votes[p], -p[1]))
            message = f"values are wrong only in the slice of rank {rank} of {size}"
            tally.add("wrong-rank-slice", key, message, expected=each.expected, found=each.found)
        else:
            tally.add(each.code, key, each.message, expected=each.expected, found=each.found)
    return tally.findings()


def _is_another_ranks(
    saved: Weights, key: str, reference: Weights, name: str, tolerance: Tolerance
) -> bool:
    """Whether this is a buffer that differs by rank, and was saved from a rank other than ours."""
    # A snapshot holds this rank's own buffers, as the reference does.
    if saved.format == "snapshot" or name not in (per_rank := reference.per_rank or {}):
        return False
    copies = per_rank[name]
    return copies is None or any(
        Spec.of(copy) == reference.specs[name]
        and not difference(key, dense(saved[key]), dense(copy), tolerance, None)
        for copy in copies
    )


def with_rounding(tolerance: Tolerance, expected: Tensor) -> Tolerance:
    import torch

    noise = 8 * torch.finfo(expected.dtype).eps * float(expected.abs().nan_to_num(0, 0).max())
    return Tolerance(tolerance.rtol, max(tolerance.atol, noise))


def cast(tensor: Tensor, saved: str, reference: str) -> Tensor:
    """Cast to the narrower of two float types. Between float16 and bfloat16, take the saved one."""
    import torch

    if saved == reference:
        return tensor
    return tensor.to(
        min(getattr(torch, saved), getattr(torch, reference), key=lambda t: t.itemsize)
    )


def difference(
    key: str, found: Tensor, expected: Tensor, tolerance: Tolerance, world_size: int | None
) -> Difference | None:
    import torch

    if "float4" in str(found.dtype):  # torch can do nothing with these but view their bytes.
        found, expected = found.view(torch.uint8), expected.view(torch.uint8)
    dtypes = Spec.of(found).dtype, Spec.of(expected).dtype
    is_float = "float" in dtypes[0]
    count, first, last, largest = 0, 0, 0, 0.0
    moments = torch.zeros(3, dtype=torch.float64, device="cpu")
    rounded = {torch.bfloat16, torch.float16} if dtypes[0] in FLOATS else set()
    for number, (ours, truth) in enumerate(zip(chunks(found), chunks(expected), strict=True)):
        a, b = cast(ours, *dtypes), cast(truth, *dtypes)
        if a.itemsize == 1 and is_float:
            a, b, truth = a.float(), b.float(), truth.float()
        # A cast that overflowed is no longer the reference's value.
        if torch.equal(a, b) and (b.dtype == truth.dtype or b.isfinite().all()):
            continue
        if is_float:
            a, b = a.double(), torch.where(b.isinf(), truth.double(), b.double())
            differs = ~torch.isclose(a, b, tolerance.rtol, tolerance.atol, equal_nan=True)
            if set(dtypes) == {"float16", "bfloat16"}:
                differs &= ~_may_round_one_number(ours, truth)
        else:
            differs = a != b
        places = differs.nonzero().view(-1)
        if not len(places):
            continue
        first = first if count else number * CHUNK + int(places[0])
        last, count = number * CHUNK + int(places[-1]), count + len(places)
        if is_float:
            a, b = a[places], b[places]
            largest = max(largest, float((a - b).abs().nan_to_num(math.inf, math.inf).max()))
            moments += torch.stack([a @ a, a @ b, b @ b])
            rounded = {dtype for dtype in rounded if torch.equal(a, b.to(dtype).double())}
    if not count:
        return None

    size = found.numel()
    value = found.reshape(-1)[first].item()
    constant = all(bool((chunk == value).all()) for chunk in chunks(found))
    code, message = "wrong-values", None
    if rounded and count > 1:
        name = "bfloat16" if torch.bfloat16 in rounded else "float16"
        message = f"values were rounded to {name} on the way, yet saved as {dtypes[0]}"
    elif constant and value in (0, 1) and is_float and _STARTS_CONSTANT.search(key):
        code, message = "stale-values", "values are stale: still the constant that they start as"
    elif constant and value == 0 and size > 1:
        message = "values are all zero, unlike the reference's"
    elif _resembles(*moments.tolist(), count=count, size=size):
        code = "stale-values"
    index = (
        [int(i) for i in torch.unravel_index(torch.tensor(first), found.shape)] if size > 1 else []
    )
    by = f", by up to {largest:.3g}" if is_float else ""
    return Difference(
        expected=f"{_shown(expected.reshape(-1)[first].item())}"
        + (f" at {index}" if index else ""),
        found=f"{_shown(value)} ({count:,} of {size:,} values differ{by})",
        digest=None if constant or math.isinf(largest) else _digest(cast(found, *dtypes)),
        slices=_slices(first, last, count, size, world_size),
        code=code,
        message=message,
    )


def _may_round_one_number(first: Tensor, second: Tensor) -> Tensor:
    """Where both may be casts of one master weight, as neither of their types holds the other."""
    import torch

    def half_step(each: Tensor, towards: Tensor) -> Tensor:
        way = torch.where(towards.double() > each.double(), math.inf, -math.inf).to(each.dtype)
        return (torch.nextafter(each, way).double() - each.double()).abs() / 2

    reach = half_step(first, second) + half_step(second, first)
    return reach.isfinite() & ((first.double() - second.double()).abs() <= reach)


def _shown(value: object) -> str:
    return f"{value:.9g}" if isinstance(value, float) else str(value)


def _resembles(aa: float, ab: float, bb: float, *, count: int, size: int) -> bool:
    """Whether the wrong values correlate with the true ones, as those of an earlier step would."""
    if count < 2 or not (0 < aa < math.inf and 0 < bb < math.inf):
        return False
    cosine = ab / math.sqrt(aa) / math.sqrt(bb)
    if 2 * count >= size and (aa - 2 * ab + bb) / bb < 0.25**2:
        return True
    # Chance gives a cosine of about 1 / sqrt(count). A scaled copy is not a stale one.
    return max(0.3, 4 / math.sqrt(count)) < cosine < 0.9999 and 0.2 < aa / bb < 3


def _slices(
    first: int, last: int, count: int, size: int, known: int | None
) -> dict[tuple[int, int], float]:
    """Find each rank and world size whose region holds all wrong values, and their share of it."""
    fits = {}
    for world_size in {*_WORLD_SIZES, known or 1} - {1}:
        stretch = -(-size // world_size)
        rank = first // stretch
        share = count / min(stretch, size - rank * stretch)
        enough = 0.5 if world_size == known else 0.9
        if rank == last // stretch and share >= enough and 1 < count < size:
            fits[rank, world_size] = share
    return fits


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(repr(Spec.of(tensor)).encode())
    digest.update(Stored.of(tensor).data.data)
    return digest.digest()


def _sources(
    saved: Weights, pool: Weights, wrong: dict[str, Difference], progress: Progress
) -> dict[bytes | None, str]:
    """Map the digest of each true tensor to its key, for those shaped like a wrong tensor."""
    dtypes: dict[tuple[int, ...], set[str]] = {}
    for key, each in wrong.items():
        if each.digest and key in saved:
            dtypes.setdefault(saved.specs[key].shape, set()).add(saved.specs[key].dtype)
    sources: dict[bytes | None, str] = {}
    for name in progress([name for name, spec in pool.specs.items() if spec.shape in dtypes]):
        spec = pool.specs[name]
        for dtype in dtypes[spec.shape]:
            if dtype == spec.dtype or {dtype, spec.dtype} <= FLOATS:
                sources.setdefault(_digest(cast(dense(pool[name]), dtype, spec.dtype)), name)
    return sources
