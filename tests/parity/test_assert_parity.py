"""``zero_world.assert_parity`` on a user's own model, and on bad input."""

import contextlib
import random

import pytest

from pytest_zero3 import Zero3Error
from pytest_zero3.suite.parity import check_parity

pytestmark = pytest.mark.zero(stage=3, world_size=2)


def test_an_unseeded_model_with_state_of_its_own_passes_and_is_left_alone(zero_world):
    import torch
    from torch import nn

    torch.manual_seed(zero_world.rank)
    model = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    error, tolerance = zero_world.assert_parity(model, train_micro_batch_size_per_gpu=8)
    assert error <= tolerance < 1e-4
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_bad_input_is_refused_with_its_fix(zero_world):
    import torch
    from torch import nn

    model = nn.Linear(7, 5)

    def sgd(rate):
        return lambda model: torch.optim.SGD(model.parameters(), rate)

    def unrepeatable(model, batch):
        values = [random.gauss(0, 1) for _ in range(7)]
        return model(torch.tensor(values, device=zero_world.device)).sum()

    def another_model(training):
        return zero_world.initialize(nn.Linear(7, 3))

    partitioned = nn.Linear(7, 5)
    engine = zero_world.initialize(partitioned)
    cases = [
        ({"model": engine}, "plain torch module, not a DeepSpeedEngine"),
        ({"model": partitioned}, "whole weights"),
        ({"model": nn.Linear(7, 5).requires_grad_(False)}, "no trainable parameter"),
        ({"model": nn.Bilinear(2, 2, 2)}, "cannot tell what a Bilinear takes"),
        ({"loss": nn.MSELoss()}, "loss must be a function"),
        ({"loss": lambda model, batch: model.bias}, "must return a scalar"),
        ({"loss": unrepeatable}, "rounding could explain"),
        ({"optimizer": sgd(0.1)(model)}, "optimizer must be a function"),
        ({"optimizer": lambda _: sgd(0.1)(model)}, "for the model that it is given"),
        ({"optimizer": sgd(0)}, "changed no weight"),
        ({"optimizer": sgd(1e30)}, "diverges with plain torch too"),
        ({"optimizer": sgd(1e-3), "bf16": {"enabled": True}}, "rounding could explain"),
        ({"steps": 0}, "steps must be a whole number"),
        ({"gradient_accumulation_steps": "auto"}, "must be a whole number"),
        ({"gradient_clipping": "auto"}, "must be a number"),
        ({"fp16": {"enabled": True}}, "cannot follow the config's 'fp16'"),
        ({"through": "lightning"}, "one of engine, accelerate, trainer, trainer_tokens, fabric"),
        ({"through": lambda training: training.model()}, "must return the DeepSpeed engine"),
        ({"through": another_model}, "holds another model"),
    ]
    for arguments, message in cases:
        with pytest.raises(Zero3Error, match=message):
            zero_world.assert_parity(**{"model": model, **arguments})

    with pytest.raises(AssertionError, match="runs stage 2 on 2 rank"):
        zero_world.assert_parity(model, through=lambda t: zero_world.initialize(t.model(), stage=2))


@pytest.mark.zero(stage=2)
def test_a_rounding_that_adam_makes_a_whole_step_is_not_blamed_on_zero(zero_world):
    """One element's gradient nearly cancels here, and the first jittered run keeps its sign."""
    features = ["accumulation", "adamw", "bf16", "recomputed", "small_buckets", "tied"]
    with contextlib.suppress(Zero3Error):  # No verdict is right, and ParityError is not.
        check_parity(zero_world, "boundaries", features)
