"""What must hold in every scenario. Each check runs on all ranks."""

from __future__ import annotations

from typing import Any

from pytest_zero3 import assert_full_shapes, assert_same_weights, read_weights, snapshot
from pytest_zero3.suite.scenario import Case, Trained


def outputs(model: Any, device: Any) -> Any:
    """The logits for a fixed input, without dropout."""
    import torch

    first = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding))
    ids = torch.tensor([[4, 7, 5, 10, 6]], device=device) % first.num_embeddings
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    # Past accelerate's autocast, which is no part of the weights.
    forward = vars(model).pop("forward", None) if hasattr(model, "_original_forward") else None
    with torch.no_grad():
        result = model.eval()(ids, **{"decoder_input_ids": ids} if decodes else {})
    if forward:
        model.forward = forward
    return getattr(result, "logits", result).float().cpu()


def _like(live: Any, model: Any, device: Any) -> Any:
    """``model``, with each tensor in the precision that the engine gave the live one."""
    ours, theirs = (
        {**dict(m.named_parameters()), **dict(m.named_buffers())} for m in (model, live)
    )
    for name in ours.keys() & theirs.keys():
        ours[name].data = ours[name].data.to(theirs[name].dtype)
    return model.to(device)


def _back_on_device(case: Case, model: Any) -> Any:
    """Lightning moves a model to the CPU when ``fit`` ends."""
    tensors = [*model.parameters(), *model.buffers()]
    is_there = all(each.device.type == case.world.device.type for each in tensors)
    return model if is_there else model.to(case.world.device)


def _buffers_that_differ(model: Any) -> list[str]:
    """The names of the buffers that each rank has from its own batches, as BatchNorm's are."""
    import torch.distributed as dist

    own = {name: repr(buffer.tolist()) for name, buffer in model.named_buffers()}
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, own)
    return [name for name in ranks[0] if any(each.get(name) != ranks[0][name] for each in ranks)]


def _take_from_rank_0(model: Any, names: list[str]) -> None:
    """A checkpoint has one copy of such buffers, rank 0's, so all ranks are held to that."""
    import torch.distributed as dist

    for name in names:
        dist.broadcast(model.get_buffer(name), 0)


def check_save(case: Case) -> None:
    """What is saved is the trained model, as an unsharded run would have saved it."""
    import torch

    world, recipe = case.world, case.recipe
    trained: Trained = case.run()
    truth = world.full_state_dict(trained.model)
    saved = trained.save()
    world.barrier()

    assert_full_shapes(saved)
    assert_same_weights(saved, truth)
    assert_same_weights(snapshot(trained.model), truth)  # saving changed nothing

    _back_on_device(case, trained.model)
    _take_from_rank_0(trained.model, _buffers_that_differ(trained.model))
    live = outputs(trained.model, world.device)
    unsharded = case.new_folder()
    with case.without_zero():
        copy = _like(trained.model, recipe.twin(case), world.device)
        assert not torch.equal(outputs(copy, world.device), live), "training changed no output"
        copy.load_state_dict(dict(truth), strict=False)
        if world.rank == 0:
            recipe.save_like(copy, saved, unsharded)
        world.barrier()
        assert_same_weights(saved, unsharded)
        if (saved / "config.json").exists():  # transformers reads old names too, and others do not.
            odd = sorted(read_weights(saved).keys() - read_weights(unsharded).keys() - truth.keys())
            assert not odd, f"saved under other names than without ZeRO: {', '.join(odd)}"

        reloaded = _like(trained.model, recipe.load(case, saved), world.device)
    torch.testing.assert_close(outputs(reloaded, world.device), live)


def check_resume(case: Case) -> None:
    """Saving at step 2, resuming and stepping equals three steps without a stop.

    AdamW's third step depends on its moments, so equal weights mean that those came back too.
    """
    folder = case.new_folder()
    model = _back_on_device(case, case.run(folder=folder, resume=False))
    own = _buffers_that_differ(model)
    _take_from_rank_0(model, own)
    unbroken = snapshot(model)
    case.world.barrier()
    model = _back_on_device(case, case.run(folder=folder, resume=True))
    _take_from_rank_0(model, own)
    assert_same_weights(snapshot(model), unbroken)


def _both_ways(case: Case) -> tuple[Any, Any]:
    """The snapshots of what the route builds under ZeRO, and without."""
    import torch

    torch.manual_seed(0)
    with case.without_zero():
        plain = snapshot(case.run(zero=False))
    torch.manual_seed(0)
    model = case.run(zero=True)
    partitioned = any(not parameter.numel() for parameter in model.parameters())
    assert partitioned == (case.world.stage == 3)
    return snapshot(model), plain


def check_load(case: Case) -> None:
    """Loading or initialising under ZeRO gives exactly what it gives without."""
    assert_same_weights(*_both_ways(case))


def check_random_init(case: Case) -> None:
    """As ``check_load``, where ZeRO may use random numbers in another order."""
    assert_same_distribution(*_both_ways(case))


def assert_same_distribution(found: Any, plain: Any) -> None:
    """Each tensor's mean and spread must lie within six standard errors of the plain one's."""
    assert_full_shapes(found, plain)
    wrong = {}
    for name, expected in plain.items():
        ours, theirs = found[name].double(), expected.double()
        if ours.equal(theirs):
            continue
        spread = theirs.std(correction=0).item()
        margin = 6 * spread * (2 / theirs.numel()) ** 0.5
        drift = [(ours.mean() - theirs.mean()).item(), ours.std(correction=0).item() - spread]
        if not all(abs(each) <= margin for each in drift):
            wrong[name] = f"spread {spread + drift[1]:.3f}, not {spread:.3f}"
    assert not wrong, f"initialised from another distribution than without ZeRO: {wrong}"
