"""Which packages a posted command needs."""

from __future__ import annotations

import ast
import os
import re
import sys
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

from packaging.utils import canonicalize_name

from pytest_zero3.libraries import LIBRARIES
from pytest_zero3.script import versions
from pytest_zero3.script.command import Command, project_roots
from pytest_zero3.stacks import distributions

#: Those with a command of their own, which get a stack of their own where they are not installed.
FRAMEWORKS = frozenset({"llamafactory", "llmtuner", "ms-swift", "axolotl"})
_QUANTIZES = re.compile(rb"BitsAndBytesConfig|load_in_[48]bit|quantization_bit|quant_bits")
_SLOW_TOKENIZER = re.compile(rb"\b(?!Auto|PreTrained)\w+Tokenizer\b|use_fast ?= ?False")
#: The packages that training scripts often import and reports seldom list, by module.
USUAL = {
    **{
        name: name.replace("_", "-")
        for name in (
            *("evaluate", "diffusers", "sentence_transformers", "torchmetrics", "einops", "nltk"),
            *("pandas", "scipy", "matplotlib", "sentencepiece", "tiktoken", "jieba", "jsonlines"),
            *("wandb", "tensorboard", "mlflow", "loguru", "rich", "termcolor", "ipdb", "fire"),
            *("click", "typer", "tyro", "omegaconf", "rouge_score", "sacrebleu", "math_verify"),
            *("colorama", "addict", "tabulate", "numba", "torchdata", "openrlhf"),
            *("prodigyopt", "dadaptation", "lion_pytorch", "ftfy", "imageio"),
            *("ujson", "orjson", "simplejson", "easydict", "humanize", "prettytable", "seqeval"),
        )
    },
    "FlagEmbedding": "flagembedding",
    "fastchat": "fschat",
    "ruamel": "ruamel-yaml",
    "sklearn": "scikit-learn",
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "hydra": "hydra-core",
    "dotenv": "python-dotenv",
    "tensorboardX": "tensorboardx",
}
_OF_THE_STACK = {name.replace("-", "_") for name in LIBRARIES}
#: These change how a library builds its models, merely by being installed.
_ACTING_UNASKED = {"kernels"}
_MOST_FILES, _MOST_BYTES = 200, 1_000_000


@dataclass(frozen=True)
class Needs:
    #: The top-level modules that its scripts import, and the modules beside them that those do.
    modules: frozenset[str] = frozenset()
    #: The packages that it needs in any case.
    named: frozenset[str] = frozenset()
    #: The frameworks whose source is here.
    checked_out: frozenset[str] = frozenset()

    @classmethod
    def of(cls, posted: Command, cwd: Path) -> Needs:
        parts = [cls._of_one(each, cwd) for each in posted.sequence]
        modules = frozenset(name for each in parts for name in each.modules)
        named = frozenset(name for each in parts for name in each.named)
        return cls(modules, named, frozenset(name for each in parts for name in each.checked_out))

    @classmethod
    def _of_one(cls, posted: Command, cwd: Path) -> Needs:
        files, modules, own = posted.python_files(cwd), set[str](), set[str]()
        roots = [root for each in files or [cwd] for root in project_roots(cwd, each)]
        roots += [above for each in files for above in each.parents[:2]]
        if posted.module:
            modules.add(posted.module.partition(".")[0])
            own |= modules if _files_of(posted.module, [cwd / posted.folder, *roots]) else set()
        named = {posted.package or "torch"} - {"torch"}
        configs = [cwd / posted.folder / w for w in posted.words if w.endswith((".yaml", ".yml"))]
        texts = [os.fsencode(" ".join(posted.words)), *map(_read, filter(os.path.isfile, configs))]
        for file in files:  # It grows as local modules are found.
            texts.append(_read(file))
            for level, module in sorted(_imports(texts[-1])):
                top = {module.partition(".")[0]} if not level else set()
                folders = list(file.parents)[level - 1 : level] if level else [*roots, file.parent]
                # A checkout of a library is not run, as the stack has that library.
                local = [] if top & _OF_THE_STACK else _files_of(module, folders)
                modules |= top
                own |= top if local else set()
                new = [each for each in local if each not in files]
                files += new if len(files) < _MOST_FILES else []
        named |= {USUAL[module] for module in (modules - own) & USUAL.keys()}
        named |= (modules - own) & FRAMEWORKS
        named |= {"bitsandbytes"} if any(map(_QUANTIZES.search, texts)) else set()
        named |= {"sentencepiece"} if any(map(_SLOW_TOKENIZER.search, texts)) else set()
        named |= {"peft"} if "--use_peft" in posted.words else set()
        is_checkout = (cwd / "swift" / "__init__.py").exists()
        named |= {"ms-swift"} if "swift" in modules and not is_checkout else set()
        return cls(frozenset(modules - sys.stdlib_module_names), frozenset(named), FRAMEWORKS & own)

    def packages(self, found: versions.Versions) -> set[str]:
        """Those of its packages that are known, installed, or listed in the report.

        A guess from a module's name could install a stranger's package.
        """
        listed = {canonicalize_name(top) for top in self.modules} & {*versions.KNOWN, *found.first}
        unasked = _ACTING_UNASKED & found.first.keys()
        installed = distributions.installed_here()
        installed.pop(distributions.PLUGIN, None)
        here = (name for name, each in installed.items() if self.modules & set(each.modules()))
        # Every stack has these two, which bound what they require.
        shared = (distributions.closure(name, installed) for name in ("torch", "pytest"))
        return {*self.named, *listed, *unasked, *here} - (set[str]().union(*shared) - {"torch"})


def _read(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_MOST_BYTES)


def _files_of(module: str, folders: list[Path]) -> list[Path]:
    """The files here that importing it would run: its own, and those of its packages."""
    paths = accumulate(module.split("."), lambda above, name: f"{above}/{name}")
    ends = [path + end for path in paths for end in ("/__init__.py", ".py")]
    places = dict.fromkeys(folder / end for folder in folders for end in ends)
    return list(filter(os.path.isfile, places))


def _imports(source: bytes) -> set[tuple[int, str]]:
    """The dots before each module's name, and the name. What is taken from one may be another."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # Running it gives the better message.
        return set()
    modules = {(0, alias.name) for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    return modules | {
        (n.level, ".".join(filter(None, [n.module, alias.name])))
        for n in nodes
        if isinstance(n, ast.ImportFrom)
        for alias in n.names
    }
