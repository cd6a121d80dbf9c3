"""Ends training after a few small steps, with the saves that a long run would have made."""

from __future__ import annotations

from typing import Any

from pytest_zero3.adapt.journal import TRAINING_ARGUMENTS, note, patch
from pytest_zero3.adapt.placement import LIGHTNING_TRAINERS
from pytest_zero3.adapt.plan import Plan

#: A twin keeps the vocabulary, so its logits take as much memory per token as the real model's.
MAX_TOKENS = 128

_LENGTHS = ("max_length", "max_seq_length", "max_completion_length")
_BATCH = (
    "per_device_train_batch_size",
    "per_device_eval_batch_size",
    "gradient_accumulation_steps",
)
_PER_TOKEN = {"input_ids", "attention_mask", "labels", "position_ids", "token_type_ids"}


def install(plan: Plan) -> None:
    if plan.tiny:
        patch(*TRAINING_ARGUMENTS)(_small_and_private)
        patch("transformers.trainer", "Trainer._prepare_inputs")(_short_inputs)
    if plan.steps:
        _cap_trainer(plan.steps)
        _cap_lightning(plan.steps)
        _cap_loaders(plan.steps)


def _change(settings: dict[str, Any], name: str, value: object) -> None:
    if (old := settings.get(name)) != value:
        settings[name] = value
        note(f"{name}={value!r} in place of {old!r}")


def _lower(settings: dict[str, Any], name: str, most: int) -> None:
    if isinstance(settings.get(name), int) and settings[name] > most:
        _change(settings, name, most)


def _small_and_private(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
    settings = vars(self)
    for name in _LENGTHS:
        _lower(settings, name, MAX_TOKENS)
    _lower(settings, "max_prompt_length", MAX_TOKENS // 2)
    # In GRPO and its kin, the batch must divide by the number of generations.
    for name in () if "num_generations" in settings else _BATCH:
        _lower(settings, name, 1)
    if self.push_to_hub:
        _change(settings, "push_to_hub", False)
    if self.report_to not in ("none", ["none"], []):
        _change(settings, "report_to", "none")
    wrapped(*args, **kwargs)


def _short_inputs(wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
    inputs = wrapped(*args, **kwargs)
    # With anything else in the batch, such as pixels, there is no telling what may be cut.
    if hasattr(inputs, "keys") and _PER_TOKEN.issuperset(inputs.keys()):
        for name, value in list(inputs.items()):
            if getattr(value, "ndim", 0) == 2 and value.shape[1] > MAX_TOKENS:
                inputs[name] = value[:, :MAX_TOKENS].contiguous()
                note(f"sequences are cut to {MAX_TOKENS} tokens")
    return inputs


def _cap_trainer(steps: int) -> None:
    @patch(*TRAINING_ARGUMENTS)
    def cap(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        settings = vars(self)
        if not 0 < self.max_steps <= steps:
            _change(settings, "max_steps", steps)
        if self.save_steps > self.max_steps:
            _change(settings, "save_steps", self.max_steps)
            if settings.get("eval_strategy") == "steps":  # a save must fall on an evaluation
                _change(settings, "eval_steps", self.max_steps)
        wrapped(*args, **kwargs)


def _cap_lightning(steps: int) -> None:
    def cap(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        batches = steps * kwargs.get("accumulate_grad_batches", 1)
        if not 0 < kwargs.get("max_steps", -1) <= steps:
            _change(kwargs, "max_steps", steps)
        # The epoch ends there too, as that is when validation and the default save come.
        if not isinstance(kwargs.get("limit_train_batches"), int):
            _change(kwargs, "limit_train_batches", batches)
        for name in ("limit_train_batches", "val_check_interval"):
            _lower(kwargs, name, batches)
        wrapped(*args, **kwargs)
        for callback in self.checkpoint_callbacks:
            _lower(vars(callback), "_every_n_train_steps", steps)
            _lower(vars(callback), "_every_n_epochs", 1)

    for module in LIGHTNING_TRAINERS:
        patch(module, "Trainer.__init__")(cap)


def _cap_loaders(steps: int) -> None:
    """For a script's own loop, and for evaluation."""
    batches = steps

    @patch("deepspeed.runtime.engine", "DeepSpeedEngine.__init__")
    def allow_for_accumulation(wrapped: Any, self: Any, args: Any, kwargs: Any) -> None:
        nonlocal batches
        wrapped(*args, **kwargs)
        batches = max(batches, steps * self.gradient_accumulation_steps())

    @patch("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
    def cap(wrapped: Any, self: Any, args: Any, kwargs: Any) -> Any:
        batch = wrapped()
        if self._num_yielded > batches:
            note(f"a DataLoader ends after {batches} batches")
            raise StopIteration
        return batch
