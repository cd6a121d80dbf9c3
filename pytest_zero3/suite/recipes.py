"""Kinds of model: how each is built, and how it is saved and loaded without ZeRO."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_zero3 import read_weights

if TYPE_CHECKING:
    from pytest_zero3.suite.scenario import Case


class Recipe:
    def build(self, case: Case, seed: int = 0) -> Any:
        """A new model. It is partitioned if a framework has turned ``zero.Init`` on."""
        raise NotImplementedError

    def twin(self, case: Case, seed: int = 0) -> Any:
        """The model as the trainer will hold it, complete before any trainer exists."""
        return self.build(case, seed)

    def save_like(self, model: Any, saved: Path, folder: Path) -> None:
        """Save an unsharded model into ``folder`` in the format that ``saved`` has."""
        import torch

        if (saved / "config.json").exists() or (saved / "adapter_config.json").exists():
            model.save_pretrained(str(folder))
        else:
            torch.save(model.state_dict(), folder / "pytorch_model.bin")

    def load(self, case: Case, saved: Path) -> Any:
        model = self.twin(case, seed=1)
        model.load_state_dict(dict(read_weights(saved)))
        return model


class Plain(Recipe):
    """What a function or class of ``modules.py`` returns."""

    def __init__(self, name: str = "Mixed", **options: Any) -> None:
        self.name, self.options = name, options

    def build(self, case: Case, seed: int = 0) -> Any:
        import torch

        from pytest_zero3.suite import modules

        torch.manual_seed(seed)
        return case.on_device(lambda: getattr(modules, self.name)(**self.options))

    def twin(self, case: Case, seed: int = 0) -> Any:
        model = self.build(case, seed)
        if hasattr(model, "configure_model"):
            case.on_device(model.configure_model)
        return model


class Pretrained(Recipe):
    """A tiny transformers model, which arrives through ``from_pretrained`` as a real one does."""

    def __init__(self, model_type: str, **config: Any) -> None:
        self.model_type = model_type
        self.config = {"num_hidden_layers": 1, **config}

    def original(self, case: Case, seed: int = 0) -> Any:
        return case.fixture("tiny_model")(self.model_type, seed=seed, **self.config)

    def publish(self, case: Case, seed: int = 0) -> tuple[Any, str]:
        """The model's class, and a folder that holds it."""
        if (self, seed) not in case.published:
            with case.without_zero():
                model = self.original(case, seed)
                folder = case.new_folder()
                if case.world.rank == 0:
                    model.save_pretrained(folder)
            case.world.barrier()
            case.published[self, seed] = type(model), str(folder)
        return case.published[self, seed]

    def build(self, case: Case, seed: int = 0) -> Any:
        cls, folder = self.publish(case, seed)
        return case.load(lambda: cls.from_pretrained(folder))

    def load(self, case: Case, saved: Path) -> Any:
        if not (saved / "config.json").exists():
            return super().load(case, saved)
        cls, _ = self.publish(case)
        return case.load(lambda: cls.from_pretrained(str(saved)))


class Adapted(Recipe):
    """A base model with a peft adapter. ``before`` changes the base, and ``after`` the result."""

    def __init__(
        self,
        kind: str = "LoraConfig",
        base: Pretrained | None = None,
        before: Callable[[Any], object] = id,
        after: Callable[[Any], object] = id,
        **options: Any,
    ) -> None:
        self.kind, self.base = kind, base or Pretrained("llama")
        self.before, self.after = before, after
        lora = {"r": 3, "target_modules": ["q_proj", "v_proj"]} if kind == "LoraConfig" else {}
        self.options = {"task_type": "CAUSAL_LM", **lora, **options}

    def peft_config(self) -> Any:
        import peft

        return getattr(peft, self.kind)(**self.options)

    def _base(self, case: Case, seed: int) -> Any:
        import torch

        model = self.base.build(case)
        torch.manual_seed(seed)
        self.before(model)
        return model

    def build(self, case: Case, seed: int = 0) -> Any:
        from peft import get_peft_model

        model = get_peft_model(self._base(case, seed), self.peft_config())
        self.after(model)
        return model

    def load(self, case: Case, saved: Path) -> Any:
        from peft import PeftModel

        if not (saved / "adapter_config.json").exists():
            return super().load(case, saved)
        # Another seed, so that whatever is random must come from the adapter.
        return PeftModel.from_pretrained(self._base(case, seed=1), str(saved))
