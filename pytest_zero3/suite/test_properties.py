"""The same invariants, on models and configs that Hypothesis draws."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

pytest.importorskip("hypothesis", reason="needs hypothesis: pip install hypothesis")

from hypothesis import Phase, given, reject, settings
from hypothesis import strategies as st

from pytest_zero3 import Zero3Error, libraries
from pytest_zero3.strategies import ModuleTree, lora_configs, module_trees, zero_configs
from pytest_zero3.suite import parity, trainers
from pytest_zero3.suite import test_deepspeed as routes
from pytest_zero3.suite.invariants import check_resume, check_save
from pytest_zero3.suite.recipes import Adapted, Recipe
from pytest_zero3.suite.scenario import Case, Scenario, needs

if TYPE_CHECKING:
    from pytest_zero3 import ZeroWorld

DEEP = settings.get_current_profile_name() == "zero3-deep"
# Shrinking takes hundreds of worlds, so only the deep profile does it.
QUICK = settings(max_examples=3, derandomize=True, phases=[Phase.explicit, Phase.generate])
effort = settings() if DEEP else QUICK


class Drawn(Recipe):
    def __init__(self, tree: ModuleTree) -> None:
        self.tree = tree

    def build(self, case: Case, seed: int = 0) -> Any:
        return self.tree.build(seed)


def case_for(world: ZeroWorld, request: Any, recipe: Recipe, route: Any, config: Any) -> Case:
    return Case(Scenario("drawn", recipe, route, config), world, request.getfixturevalue)


@pytest.mark.deepspeed
@pytest.mark.parametrize("route", [routes.save_16bit, routes.checkpoint])
@effort
@given(tree=module_trees(), config=zero_configs())
def test_any_module_is_saved(
    zero_world: ZeroWorld, request: Any, route: Any, tree: ModuleTree, config: dict[str, Any]
) -> None:
    check_save(case_for(zero_world, request, Drawn(tree), route, config))


@pytest.mark.deepspeed
@effort
@given(tree=module_trees(), config=zero_configs())
def test_any_module_resumes(
    zero_world: ZeroWorld, request: Any, tree: ModuleTree, config: dict[str, Any]
) -> None:
    check_resume(case_for(zero_world, request, Drawn(tree), routes.three_steps, config))


@pytest.mark.peft
@needs("peft>=0.9")
@effort
@given(lora=lora_configs())
def test_any_lora_is_saved(zero_world: ZeroWorld, request: Any, lora: dict[str, Any]) -> None:
    check_save(case_for(zero_world, request, Adapted(**lora), trainers.save_model, {}))


# A search ends at its first failure, so it leaves to the rows what a known bug is sure to break.
IS_OLD = libraries.satisfied("deepspeed<0.20.2")
BROKEN_WHEN_OLD = {"unused", "unused_early", "unused_late", "fp32_sums", "scattered"}
FEATURES = [name for name in parity.FEATURES if not (IS_OLD and name in BROKEN_WHEN_OLD)]


def avoids_open_bugs(features: set[str]) -> bool:
    keeps_moving = features & {"unused", "unused_early"} and features & {"momentum", "adamw"}
    return not keeps_moving and not {"reused", "recomputed"} <= features


LOOPS = [
    pytest.param(loop, marks=getattr(pytest.mark, library))
    for loop, library in parity.LOOPS.items()
    # trainer_tokens differs from trainer in one division, which a row of test_parity covers.
    if (DEEP and loop != "trainer_tokens") or loop == "engine"
]
TRAININGS = {
    "features": st.sets(st.sampled_from(FEATURES)).filter(avoids_open_bugs),
    "tree": st.none() | module_trees(),
    "config": zero_configs().filter(lambda each: not (IS_OLD and "contiguous_gradients" in each)),
}


def check_drawn_parity(
    world: ZeroWorld, loop: str, features: set[str], tree: ModuleTree | None, config: dict[str, Any]
) -> None:
    try:
        parity.check_parity(world, loop, sorted(features), tree and tree.build(), **config)
    except Zero3Error as error:
        # Plain torch alone has shown that this example can give no verdict.
        if not str(error).startswith(("rounding could explain", "training diverges")):
            raise
        reject()


@pytest.mark.parity
@pytest.mark.zero(stage=[2, 3])
@pytest.mark.parametrize("loop", LOOPS)
@effort
@given(**TRAININGS)
def test_any_parity(
    zero_world: ZeroWorld, loop: str, features: Any, tree: Any, config: Any
) -> None:
    check_drawn_parity(zero_world, loop, features, tree, config)


@pytest.mark.parity
@pytest.mark.zero(stage=1)
@pytest.mark.parametrize("loop", LOOPS)
@effort
@given(**TRAININGS)
def test_any_parity_at_stage_1(
    zero_world: ZeroWorld, loop: str, features: Any, tree: Any, config: Any
) -> None:
    check_drawn_parity(zero_world, loop, features, tree, config)
