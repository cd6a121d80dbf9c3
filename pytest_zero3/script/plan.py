"""What the controller asks of the ranks that run a script."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

#: With which argparse exits on a bad argument. Before any engine is built, it is no verdict.
USAGE_STATUS = 2
#: The file by which a folder is a checkpoint of Trainer.
TRAINER_STATE = "trainer_state.json"
#: The trait of a run in which a Llama stood in for a model that has code of its own.
WITHOUT_OWN_CODE = "without_own_code"
#: That of a run in which Liger was asked for, and turned off.
WITHOUT_LIGER = "without_liger"
#: That of a run in which a dense model stood in for one whose name speaks of experts.
WITHOUT_EXPERTS = "without_experts"
#: That of a run in which a model for images got a processor that takes none.
TEXT_ALONE = "text_alone"
#: That of a run in which the step limit cut a script's own loop short.
LOADER_CUT = "loader_cut"
#: That of a run in which made-up rows stood in for a data set.
MADE_UP = "made_up"
#: That of a run in which a model is a twin.
HAS_TWIN = "has_twin"
#: That of a run in which ranks share out a model's heads.
SPLITS_HEADS = "splits_heads"
#: The place of a setting that is the model's, and not the script's.
IN_MODEL = "the model's config"


@dataclass(frozen=True)
class Plan:
    #: The script's path, or with `is_module` its module's name, and its arguments. Then the folder
    #: to run it in.
    argv: list[str]
    cwd: str
    #: The run's own folder, for twins and configs. Nothing in it counts as saved by the script.
    scratch: str
    #: The folder that ``{tmp}`` stands for.
    tmp: str
    #: The file system's time just before the world started, in nanoseconds.
    started: int
    #: None leaves the script's own stage.
    stage: int | None = None
    #: The DeepSpeed config for a script that has none, and the file that it came from, if any.
    config: dict[str, Any] | None = None
    config_file: str | None = None
    #: What to call that config in messages. None where the user gave none.
    config_name: str | None = None
    tiny: bool = False
    #: The step limit. 0 means none.
    steps: int = 0
    #: The hidden size of twins and stand-ins. None is their usual one.
    width: int | None = None
    #: For each model name that gets a stand-in, the model type to use.
    models: dict[str, str] = field(default_factory=dict)
    #: For each data set's name, a file or a form. The name ``*`` stands for all that cannot be had.
    data: dict[str, str] = field(default_factory=dict)
    #: The folder below `cwd` that the command changes to.
    folder: str = "."
    is_module: bool = False
    #: The program that the command line named, such as ``deepspeed`` or ``swift``.
    program: str | None = None
    #: How many ranks the reporter had, where the command or the config says.
    processes: int | None = None
    #: Whether the script gets ``--local_rank`` as its first argument.
    passes_rank: bool = False
    #: Whether it only shows if a crash that came before any save also happens without ZeRO.
    ends_at_save: bool = False
    #: Whether even the smallest parameters are partitioned between steps.
    keeps_none_whole: bool = False
    #: Whether the run is repeated with any package that it turns out to lack.
    adds_packages: bool = False
    #: The version of torch that the script was meant for, if that is known.
    torch: str | None = None
    #: Whether that torch, or else the newest of the stack's day, unpickles any class by default.
    loads_any_class: bool = False
    #: Whether that torch let a scheduler have more groups than its optimizer.
    has_lenient_scheduler: bool = False
    #: Whether it could import Dynamo inside ``zero.Init``, as its optimizers do when first built.
    imports_dynamo_anywhere: bool = False
    #: The versions of the projects around the script, which its poster will have installed.
    projects: dict[str, str] = field(default_factory=dict)
    #: A checkpoint that an earlier run made, to stand in for the one that the script resumes from.
    checkpoint: str | None = None
    #: The names of the script's optional settings that this run leaves at their defaults,
    #: of the lines that get a parameter's true size in place of its placeholder's, and of the
    #: functions that get their code from `later_sources`.
    without: list[str] = field(default_factory=list)
    #: For a library's files, by their paths below site-packages, those of a later release.
    later_sources: dict[str, str] = field(default_factory=dict)

    def save(self) -> str:
        """Write it where the ranks can `load` it, and return that path."""
        (file := Path(self.scratch, "plan.json")).write_text(json.dumps(asdict(self)))
        return str(file)

    @classmethod
    def load(cls, file: str) -> Plan:
        return cls(**json.loads(Path(file).read_text()))

    def is_fresh(self, path: str | os.PathLike[str]) -> bool:
        """Whether the file has changed since the world started. No program can set that time."""
        return os.path.exists(path) and os.stat(path).st_ctime_ns > self.started
