"""The manifest of a live model, in real worlds."""

import json

import pytest

from pytest_zero3.weights import partitions
from pytest_zero3.weights.manifest import Manifest, describe
from tests.weights.helpers import llama, lora


@pytest.mark.zero(stage=[2, 3], world_size=2)
def test_one_rank_alone_describes_what_a_gather_gives(zero_world):
    import torch

    from pytest_zero3.world.worker.heartbeat import collective_counts

    model = lora(llama(tie_word_embeddings=True), modules_to_save=["norm"])
    model.register_buffer("count", torch.ones(3, dtype=torch.int64))
    model.odd = torch.nn.Linear(1, 1)  # One value, so rank 1's region is empty.
    engine = zero_world.initialize(model)
    before = collective_counts()
    manifest = describe(engine)
    assert collective_counts() == before
    assert Manifest.from_json(json.loads(json.dumps(manifest.to_json()))) == manifest

    truth = zero_world.full_state_dict(engine)
    assert {k: spec.shape for k, spec in manifest.specs.items()} == {
        k: tuple(tensor.shape) for k, tensor in truth.items()
    }
    assert manifest.buffers == ("count",)
    assert "base_model.model.lm_head.weight" in manifest.ties
    assert manifest.world_size == {2: None, 3: 2}[zero_world.stage]
    for name, parameter in model.named_parameters() if zero_world.stage == 3 else ():
        first, second = manifest.regions[name]
        assert (first.start, first.stop, second.stop) == (0, second.start, truth[name].numel())
        start, stop = manifest.regions[name][zero_world.rank]
        own = partitions.local_values(parameter)[: stop - start].cpu()
        assert torch.equal(own, truth[name].flatten()[start:stop])


def test_an_adapters_keys_are_those_that_peft_saves(tmp_path):
    from safetensors.torch import load_file

    model = lora(use_dora=True, modules_to_save=["lm_head"])
    model.save_pretrained(tmp_path)
    keys = describe(model).adapters["default"]
    required = keys.sources.keys() - set(keys.optional)
    assert required == load_file(tmp_path / "adapter_model.safetensors").keys()
