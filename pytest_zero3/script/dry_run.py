"""Runs a launcher's own code up to the point where it would start a script, and says what that is.

This is a program, which `launch` runs with the interpreter of the script's stack. Its argument is a
JSON file with a command. It replaces that with the fields of a `Launch`.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from pytest_zero3 import libraries, patching
from pytest_zero3.configs import config_file
from pytest_zero3.configs.usual import Usual
from pytest_zero3.errors import Zero3Error
from pytest_zero3.patching import old_deepspeed, shims
from pytest_zero3.script import command, invocation
from pytest_zero3.script.limits import FIRST
from pytest_zero3.script.rank.journal import callers

#: ``accelerate config`` writes these, whatever the answers. Any other unknown key may be a typo.
_LATER_KEYS = {"debug", "enable_cpu_affinity", "tpu_env", "tpu_use_cluster", "tpu_use_sudo"}


class Caught(BaseException):
    """A launcher was about to start these words, with this environment."""

    def __init__(self, words: list[str], env: Any) -> None:
        self.words, self.env = words, dict(env)


class DryRun:
    def __init__(self, folder: Path, config: str | None, is_tiny: bool) -> None:
        self._folder, self._config, self._is_tiny = folder, config, is_tiny
        self.notes: list[str] = []
        self.processes: int | None = None
        self.passes_rank = False
        self._is_counted = False
        shims.allow_torchvision()
        old_deepspeed.install("cpu")
        patching.wrap("catch-torchrun")(self._catch_torchrun)
        patching.wrap("catch-programs")(self._catch_program)
        patching.wrap("one-machine")(self._validate)
        # trl's command builds the script's arguments only to tell them from the launcher's.
        patching.wrap("idle-arguments")(
            lambda _, it, *rest: vars(it).update(distributed_state=None)
        )

    def follow(self, posted: command.Command) -> command.Command:
        while posted.launcher:
            try:
                self._start(posted.launcher, list(posted.words[1:]))
            except Caught as caught:
                os.environ.clear()
                os.environ.update(caught.env)
                posted = invocation.parse(caught.words, Path.cwd())
                os.environ.update(posted.variables)
                self.notes += posted.notes
            else:
                raise Zero3Error(f"{posted.launcher} started no script")
        return posted

    def _start(self, program: str, args: list[str]) -> None:
        sys.argv = [program, *args]
        package = command.LAUNCHERS[program]
        if package == "deepspeed":
            self._deepspeed(args)
        elif package == "torch":
            import_module("torch.distributed.run" if program == "torchrun" else program).main(args)
        elif entries := metadata.entry_points(group="console_scripts", name=program):
            if package == "llamafactory":  # On a machine without GPUs it would train at once.
                first = FIRST[package]
                if not libraries.satisfied(f"llamafactory>={first}.dev0"):
                    raise Zero3Error(
                        f"before {first}, {program} trains in its own process and starts no ranks; "
                        f"add --with llamafactory=={first}"
                    )
                if "FORCE_TORCHRUN" not in os.environ:
                    self.notes.append(
                        "FORCE_TORCHRUN=1 is added; on one GPU, DeepSpeed fails without it"
                    )
                os.environ["FORCE_TORCHRUN"] = "1"
                os.environ.setdefault("NPROC_PER_NODE", "gpu")
            next(iter(entries)).load()()
        else:
            raise Zero3Error(f"{program} is not installed; add --with {package}")

    def _deepspeed(self, args: list[str]) -> None:
        """Its ``main`` would count this machine's GPUs and log in to the reporter's hosts."""
        given = import_module("deepspeed.launcher.runner").parse_args(args)
        slots = [host.partition(":")[2] for host in given.include.split("@")]
        if all(slots):
            self.processes = sum(len(each.split(",")) for each in slots)
        elif given.num_gpus > 0:
            self.processes = given.num_gpus * max(given.num_nodes, 1)
        self.passes_rank = not given.no_local_rank
        raise Caught([*_python(given), given.user_script, *given.user_args], os.environ)

    def _catch_torchrun(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        (given,) = args
        counts = str(given.nproc_per_node), str(given.nnodes).rpartition(":")[2]
        if all(map(str.isdigit, counts)) and not self._is_counted:
            self.processes = int(counts[0]) * int(counts[1])
        words = [*_python(given), given.training_script, *given.training_script_args]
        raise Caught(words, os.environ)

    def _catch_program(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> None:
        if wrapped.__name__ == "execvpe":
            raise Caught(*args[1:])
        given = args[0] if args else kwargs["args"]
        words = shlex.split(given) if isinstance(given, str) else list(map(str, given))
        name = os.path.basename(words[0])
        is_launch = name.startswith("python") or name in command.LAUNCHERS
        # DeepSpeed's import has py-cpuinfo start a Python. Nothing else may get past.
        if is_launch and not any(package == "cpuinfo" for package, _ in callers()):
            raise Caught(words, kwargs.get("env") or os.environ)
        wrapped(*args, **kwargs)

    def _validate(self, wrapped: Any, _: Any, args: Any, kwargs: Any) -> Any:
        (given,) = args
        self._choose_config(given)
        asked = given.num_processes
        result = given, defaults, _ = wrapped(given)
        if given.use_fsdp or given.use_megatron_lm or given.tpu:
            raise Zero3Error("this accelerate launch is not for DeepSpeed; check its config")
        self.processes = int(given.num_processes) if asked or defaults else None
        self._is_counted = True
        given.num_machines, given.machine_rank, given.main_process_port = 1, 0, 0
        given.main_process_ip, given.deepspeed_hostfile = None, None
        return result

    def _choose_config(self, given: Any) -> None:
        """Have accelerate read a tidied copy of its config, or ``--config`` for a missing one."""
        import yaml

        named, content = given.config_file, config_file.load(self._config, Path.cwd()).launch
        if named and os.path.isfile(named):
            content = config_file.for_accelerate(named, Path.cwd())
        elif named and self._config:
            self.notes.append(f"{self._config} stands in for {named}, which does not exist")
            given.config_file = None
        elif named and self._is_tiny and (usual := Usual.named(named)):
            self.notes.append(usual.sentence(named))
            content = usual.for_accelerate()
        elif named:
            raise Zero3Error(f"{named}: no such file; save it, or give a config with --config")
        if content:
            content = self._known_keys(content)
            given.config_file = str(self._folder / "accelerate.yaml")
            Path(given.config_file).write_text(yaml.safe_dump(content))

    def _known_keys(self, content: dict[str, Any]) -> dict[str, Any]:
        """A report's versions may be older than the accelerate that wrote its config."""
        fields = import_module("accelerate.commands.config.config_args").ClusterConfig
        later = sorted(content.keys() & _LATER_KEYS - fields.__dataclass_fields__.keys())
        if later:
            self.notes.append(f"the config's {', '.join(later)} is dropped, as it came later")
        return {key: value for key, value in content.items() if key not in later}


def _python(given: Any) -> list[str]:
    return [] if given.no_python else ["python", *(["-m"] if given.module else [])]


def main() -> None:
    del sys.path[0]  # The current folder, which no launcher has on its path.
    file, before = Path(sys.argv[1]), dict(os.environ)
    request = json.loads(file.read_text())
    run, words = DryRun(file.parent, request["config"], request["tiny"]), request["words"]
    try:
        found = run.follow(command.Command(tuple(words), launcher=words[0]))
    except Zero3Error as error:
        file.write_text(json.dumps({"error": str(error)}))
        return
    answer = {
        "argv": found.words,
        "is_module": found.is_module,
        "env": {name: value for name, value in os.environ.items() if before.get(name) != value},
        "processes": run.processes,
        "passes_rank": run.passes_rank,
        "notes": run.notes,
    }
    file.write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
