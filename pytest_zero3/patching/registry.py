"""Every patch that pytest-zero3 makes to a library. None changes which weights are saved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from packaging.requirements import Requirement

from pytest_zero3 import libraries


class Scope(Enum):
    """Where a patch is applied."""

    CPU_SHIM = "every world on a CPU"
    CUDA_SHIM = "every world on a GPU"
    SHIM = "every world"
    WATCH = "every world, to watch it"
    TEST = "tests"
    SCRIPT = "scripts"
    CPU_SCRIPT = "scripts on a CPU"
    STEPS = "scripts with a step limit"
    TINY = "tiny runs"
    LAUNCHER = "the dry run of a posted command line"


@dataclass(frozen=True)
class Patch:
    name: str
    scope: Scope
    #: Each is ``module:attribute``. One that is missing is an error.
    targets: Sequence[str]
    reason: str
    #: The releases that have the targets and need the patch, as a requirement. None means all.
    versions: str | None = None
    #: Further private names that its code relies on. A test looks for them too.
    uses: Sequence[str] = ()
    #: Whether ``@pytest.mark.zero_without_shim`` may name it.
    can_be_switched_off: bool = False

    @property
    def is_shim(self) -> bool:
        return self.scope in (Scope.SHIM, Scope.CPU_SHIM, Scope.CUDA_SHIM)

    def applies(self) -> bool:
        """A library that gives no version, as a bare checkout, is patched in any case."""
        return not self._version() or libraries.satisfied(self.versions or "")

    def needs_targets(self) -> bool:
        """False only where the version cannot tell which side of a bound in `versions` it is on."""
        if self.versions is None:
            return True
        return bool(self._version()) and not libraries.is_prerelease(self.versions)

    def _version(self) -> str | None:
        return self.versions and libraries.version(Requirement(self.versions).name)

    def by_module(self) -> dict[str, list[str]]:
        modules: dict[str, list[str]] = {}
        for module, _, name in (target.partition(":") for target in self.targets):
            modules.setdefault(module, []).append(name)
        return modules


def _in(module: str, names: str) -> list[str]:
    return [f"{module}:{name}" for name in names.split()]


_ZERO_OPTIMIZERS = (
    "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer",
    "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3",
)
_BF16_OPTIMIZER = "deepspeed.runtime.bf16_optimizer:BF16_Optimizer"

# Lightning is published whole, and as two packages with other names.
_FABRIC = ("lightning.fabric", "lightning_fabric")
_PYTORCH = ("lightning.pytorch", "pytorch_lightning")
_STRATEGIES = [f"{each}.strategies.deepspeed:DeepSpeedStrategy" for each in _FABRIC + _PYTORCH]
_LIGHTNING_TRAINERS = [f"{each}.trainer.trainer:Trainer.__init__" for each in _PYTORCH]
_ARGUMENTS = "transformers.training_args:TrainingArguments.__post_init__"
_CONFIG_DICT = "transformers.configuration_utils:PretrainedConfig.get_config_dict"
_FROM_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
_TOKENIZERS = [
    "transformers.models.auto.tokenization_auto:AutoTokenizer.from_pretrained",
    "transformers.models.auto.processing_auto:AutoProcessor.from_pretrained",
    "transformers.processing_utils:ProcessorMixin.from_pretrained",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase.from_pretrained",
]
_DIFFUSERS_MODEL = "diffusers.models.modeling_utils:ModelMixin.from_pretrained"
_PIPELINE = "diffusers.pipelines.pipeline_utils:DiffusionPipeline"
_PARTITIONING = "deepspeed.runtime.zero.partition_parameters"
_SWAP = "deepspeed.runtime.swap_tensor"
_OLD = "deepspeed<0.16.0.dev0"
#: The release of Triton whose interpreter runs Liger's kernels, whatever a report's day.
INTERPRETER = "triton==3.9.0"

_DEEPSPEED = [
    Patch(
        "no-shared-memory-op",
        Scope.CPU_SHIM,
        ["deepspeed.comm.torch:build_shm_op"],
        "DeepSpeed would compile a shared-memory all-reduce on first use. gloo does the same job.",
        versions="deepspeed>=0.14.2",
    ),
    Patch(
        "plain-swapping",
        Scope.CPU_SHIM,
        [
            f"{_SWAP}.partitioned_param_swapper:AsyncPartitionedParameterSwapper.__init__",
            f"{_SWAP}.partitioned_optimizer_swapper:PartitionedOptimizerSwapper.__init__",
            f"{_SWAP}.pipelined_optimizer_swapper:PipelinedOptimizerSwapper.__init__",
        ],
        "NVMe offload would compile an op against libaio. Plain reads and writes do the same job.",
        uses=_in(f"{_SWAP}.optimizer_utils", "MIN_AIO_BYTES AIO_ALIGNED_BYTES"),
    ),
    Patch(
        "wait-for-gathers",
        Scope.CPU_SHIM,
        [f"{_PARTITIONING}:Init._allgather_params_coalesced"],
        "A gather of several parameters waits only for the last, which is enough on NCCL alone.",
        versions="deepspeed>=0.16.0.dev0,<0.19.8",
        can_be_switched_off=True,
    ),
    Patch(
        "probe-without-nvcc",
        Scope.CUDA_SHIM,
        ["deepspeed.ops.op_builder.all_ops:ALL_OPS"],
        "On import DeepSpeed asks nvcc which ops it could build, and raises where there is none.",
        versions="deepspeed<0.19.5",
    ),
    Patch(
        "long-group-timeout",
        Scope.TEST,
        _in("torch.distributed.distributed_c10d", "default_pg_timeout default_pg_nccl_timeout"),
        "The groups that DeepSpeed makes would time out during a debugging session.",
    ),
    Patch(
        "record-engines",
        Scope.WATCH,
        ["deepspeed.runtime.engine:DeepSpeedEngine.__init__"],
        "Notes each engine's stage, size and model, to prove that ZeRO ran.",
    ),
    Patch(
        "deepspeed-config",
        Scope.SCRIPT,
        ["deepspeed:initialize"],
        "Gives the engine the run's config and stage, and fits the batch size to the world.",
    ),
    Patch(
        "zero-init-config",
        Scope.SCRIPT,
        [f"{_PARTITIONING}:Init.__init__"],
        "Does the same for `zero.Init`, and turns it off below stage 3.",
    ),
    Patch(
        "watch-start",
        Scope.SCRIPT,
        [f"{_PARTITIONING}:Init.__enter__", "deepspeed.runtime.engine:DeepSpeedEngine.__init__"],
        "A failure before either of these is no verdict on ZeRO.",
    ),
    Patch(
        "watch-slicing",
        Scope.SCRIPT,
        ["deepspeed:initialize"],
        "Notes which slice of each weight tensor parallelism leaves on a rank.",
    ),
    Patch(
        "watch-early-slicing",
        Scope.SCRIPT,
        ["deepspeed:tp_model_init"],
        "The same, where a model is sliced before it has an engine.",
        versions="deepspeed>=0.16.4",
    ),
    Patch(
        "watch-engine-config",
        Scope.TINY,
        ["deepspeed.runtime.engine:DeepSpeedEngine"],
        "Notices code that takes the engine's config for the model's, and falls back on a default.",
    ),
    Patch(
        "watch-steps",
        Scope.SCRIPT,
        ["deepspeed.runtime.engine:DeepSpeedEngine.step"],
        "Notes whether the script trained at all.",
    ),
    Patch(
        "watch-restores",
        Scope.SCRIPT,
        ["deepspeed.runtime.engine:DeepSpeedEngine.load_checkpoint"],
        "Holds the weights to the checkpoint that they were restored from.",
    ),
    Patch(
        "watch-master-weights",
        Scope.SCRIPT,
        ["deepspeed.runtime.engine:DeepSpeedEngine.step"],
        "Notes weights that the script has set, and that this step will undo.",
    ),
    Patch(
        "watch-initialisers",
        Scope.TINY,
        [f"torch:Tensor.{name}" for name in ("normal_", "uniform_", "fill_", "zero_")],
        "Notes a line of the script that fills a placeholder, as `torch.nn.init` does.",
    ),
    Patch(
        "watch-gathered-writes",
        Scope.TINY,
        _in(_PARTITIONING, "GatheredParameters.__enter__ GatheredParameters.__exit__"),
        "Notes a block of the script that changes a weight, and has no `modifier_rank`.",
    ),
    Patch(
        "watch-rates",
        Scope.TINY,
        ["torch.optim.lr_scheduler:LRScheduler.step"],
        "Notes a parameter group that gets the rate of one that DeepSpeed has removed.",
    ),
    Patch(
        "watch-backward",
        Scope.TINY,
        ["deepspeed.runtime.engine:DeepSpeedEngine.backward"],
        "Tells one micro-batch's gradients from the next one's.",
    ),
    Patch(
        "watch-gradients",
        Scope.TINY,
        [f"{each}.step" for each in (*_ZERO_OPTIMIZERS, _BF16_OPTIMIZER)],
        "Records the gradients that the inner optimizer gets.",
    ),
    Patch(
        "watch-muon",
        Scope.TINY,
        ["deepspeed.runtime.zero.muon.original_muon:muon_update"],
        "Records what Muon's updates are made from.",
        versions="deepspeed>=0.17.6",
    ),
    Patch(
        "watch-zero-grad",
        Scope.TINY,
        [
            f"{each}.zero_grad"
            for each in (*_ZERO_OPTIMIZERS, "deepspeed.runtime.engine:DeepSpeedEngine")
        ],
        "Notes a step whose gradients the script discards, which is then not checked.",
    ),
    Patch(
        "watch-set-gradients",
        Scope.TINY,
        _in("deepspeed.utils.tensor_fragment", "safe_set_full_grad safe_set_local_grad"),
        "Records the gradients that the script sets.",
        versions="deepspeed>=0.15.3",
    ),
    Patch(
        "watch-set-masters",
        Scope.SCRIPT,
        _in(
            "deepspeed.utils.tensor_fragment", "safe_set_full_fp32_param safe_set_local_fp32_param"
        ),
        "These set the fp32 copy alone, so the weight differs from it until the next step.",
        versions="deepspeed>=0.12.4",
    ),
    Patch(
        "watch-updated-gradients",
        Scope.TINY,
        _in("deepspeed.utils.tensor_fragment", "safe_update_full_grad_vectorized"),
        "Records the gradients that the script updates.",
        versions="deepspeed>=0.16.9",
    ),
    Patch(
        "watch-bf16-zero-grad",
        Scope.TINY,
        [f"{_BF16_OPTIMIZER}.zero_grad"],
        "As watch-zero-grad, for the optimizer of stage 1 with bf16 and fp32 sums.",
        versions="deepspeed>=0.16.5",
    ),
    Patch(
        "watch-reads",
        Scope.SCRIPT,
        ["deepspeed.runtime.zero.parameter_offload:register_external_parameter"],
        "Notes a parameter that is gathered because a forward reads it, as for its dtype.",
    ),
    Patch(
        "watch-exports",
        Scope.SCRIPT,
        ["deepspeed.runtime.engine:DeepSpeedEngine.save_16bit_model"],
        "Notes when it declines to write the file, which it does without an error.",
    ),
    Patch(
        "real-persistence",
        Scope.TINY,
        [
            "deepspeed.runtime.zero.parameter_offload:DeepSpeedZeRoOffload.mark_persistent_parameters"
        ],
        "Keeps those parameters of a twin whole that are below the threshold in the real model.",
    ),
    Patch(
        "no-early-persistence",
        Scope.TINY,
        [f"{_PARTITIONING}:Init._update_persist_config"],
        "In these releases `zero.Init` would decide that too, by the twin's own sizes.",
        versions="deepspeed>=0.9,<0.13",
    ),
    Patch(
        "real-shards",
        Scope.TINY,
        ["transformers.modeling_utils:PreTrainedModel.save_pretrained"],
        "Saves a twin in shards if the real model would be over `max_shard_size`.",
        uses=["transformers.utils.hub:convert_file_size_to_int"],
    ),
    Patch(
        "allow-fp16",
        Scope.CPU_SCRIPT,
        ["deepspeed.accelerator.cpu_accelerator:CPU_Accelerator.is_fp16_supported"],
        "DeepSpeed refuses fp16 on most CPUs, though torch can emulate it.",
        versions="deepspeed>=0.16",
    ),
    Patch(
        "plain-adamw",
        Scope.CPU_SCRIPT,
        [
            "deepspeed.ops.adam.fused_adam:FusedAdam",
            "deepspeed.ops.adam.cpu_adam:DeepSpeedCPUAdam",
            "deepspeed.ops.lamb.fused_lamb:FusedLamb",
            "bitsandbytes.optim.optimizer:Optimizer8bit",
        ],
        "These optimizers need a GPU or a compiler, so each gives torch's AdamW.",
    ),
    Patch(
        "plain-adamw-for-lion",
        Scope.CPU_SCRIPT,
        ["deepspeed.ops.lion.fused_lion:FusedLion", "deepspeed.ops.lion.cpu_lion:DeepSpeedCPULion"],
        "So do these.",
        versions="deepspeed>=0.11",
    ),
]

_OLD_DEEPSPEED = [
    Patch(
        "old-elastic-names",
        Scope.SHIM,
        ["torch.distributed.elastic.agent.server.api:WorkerSpec"],
        "DeepSpeed imports two names that torch has dropped, for a launcher that is not used.",
        versions="deepspeed<0.14.4",
    ),
    Patch(
        "old-numpy-names",
        Scope.SHIM,
        ["numpy:ndarray"],
        "It imports a constant that numpy 2 has dropped, for autotuning.",
        versions="deepspeed<0.14.4",
    ),
    Patch(
        "torch-flatten",
        Scope.SHIM,
        ["deepspeed.ops.op_builder.utils:UtilsBuilder.load"],
        "It would compile an op that only calls torch's own functions to flatten tensors.",
        versions="deepspeed<0.9.5",
    ),
    Patch(
        "gpu-path-on-cpu",
        Scope.CPU_SHIM,
        ["deepspeed.accelerator:set_accelerator"],
        "Its CPU accelerator is missing or needs Intel's packages. It gets the one for CUDA, with "
        "the CPU as its device and streams that do their work at once.",
        versions=_OLD,
        uses=["deepspeed.accelerator.cuda_accelerator:CUDA_Accelerator"],
    ),
    Patch(
        "no-op-probes",
        Scope.CPU_SHIM,
        ["deepspeed.ops.op_builder.all_ops:ALL_OPS"],
        "On import it would ask compilers which of the CUDA ops they can build.",
        versions=_OLD,
    ),
    Patch(
        "collectives-in-order",
        Scope.CPU_SHIM,
        ["deepspeed.comm.torch:TorchBackend"],
        "That path relies on NCCL to finish collectives in order, so each is waited for.",
        versions=_OLD,
    ),
    Patch(
        "cpu-tensor-types",
        Scope.CPU_SHIM,
        [
            "deepspeed.runtime.engine:split_half_float_double_sparse",
            "deepspeed.runtime.zero.stage_1_and_2:split_half_float_double",
        ],
        "It sorts gradients by type names that hold the device, which a CPU's do not.",
        versions=_OLD,
    ),
]

_TORCH = [
    Patch(
        "show-work-waits",
        Scope.WATCH,
        ["torch.distributed.distributed_c10d:Work.wait"],
        "Gives this wait a Python frame, so that a stack shows when a rank waits for another.",
        uses=[
            "torch.distributed.distributed_c10d:_world.pg_names",
            *_in("torch.distributed", "ProcessGroup._get_sequence_number_for_group"),
            *_in("torch.distributed", "ProcessGroup._get_backend ProcessGroup._device_types"),
        ],
    ),
    Patch(
        "seed-imports",
        Scope.TEST,
        ["torch:default_generator", "numpy.random:seed"],
        "Seeds them, so that test modules draw the same parameters in every rank.",
    ),
    Patch(
        "watch-saves",
        Scope.SCRIPT,
        ["torch:save", "safetensors.torch:save_file", "safetensors.numpy:save_file"],
        "Notes which line wrote which file. These write in native code, unseen by audit hooks.",
    ),
    Patch(
        "watch-dumps",
        Scope.SCRIPT,
        ["torch:save", "pickle:dump", *_in("numpy", "save savez savez_compressed")],
        "Notes placeholders that a script saves in a form that is not read back.",
    ),
    Patch(
        "watch-file-reads",
        Scope.SCRIPT,
        [
            "deepspeed.utils.zero_to_fp32:get_fp32_state_dict_from_zero_checkpoint",
            "safetensors.torch:load_file",
            "torch:load",
        ],
        "What a script writes next may be the weights of an earlier save.",
    ),
    Patch(
        "watch-looks",
        Scope.SCRIPT,
        _in(
            "torch.nn.modules.module", "Module.state_dict Module.parameters Module.named_parameters"
        ),
        "Notes which line of the script takes placeholders out of a model.",
    ),
    Patch(
        "watch-uncompiled",
        Scope.SCRIPT,
        ["torch:compile"],
        "Dynamo cannot trace these watchers, so a compiled model runs eagerly in its wrapper.",
    ),
    Patch(
        "watch-counts",
        Scope.SCRIPT,
        _in("torch.nn.parameter", "Parameter.numel Parameter.nelement"),
        "Notes which line counts their elements.",
    ),
    Patch(
        "watch-sizes",
        Scope.TINY,
        _in("torch.nn.parameter", "Parameter.shape Parameter.size Parameter.numel Parameter.ndim"),
        "Notes the lines that take a placeholder's size. In a trial, some get the true one.",
    ),
    Patch(
        "answer-for-cuda",
        Scope.CPU_SCRIPT,
        ["torch:cuda"],
        "Answers the script's own questions as a GPU would. Libraries are told the truth.",
    ),
    Patch(
        "cuda-is-cpu",
        Scope.CPU_SCRIPT,
        _in(
            "torch", "Tensor.cuda Tensor.pin_memory Tensor.record_stream Tensor.to _C._nn._parse_to"
        ),
        "Tensors that are sent to a CUDA device stay on the CPU.",
    ),
    Patch(
        "load-on-cpu",
        Scope.CPU_SCRIPT,
        ["torch:load"],
        "A `map_location` on a CUDA device becomes the CPU.",
    ),
    Patch(
        "load-any-class",
        Scope.SCRIPT,
        ["torch:load"],
        "For a report from before torch 2.6, `weights_only` defaults to False. The libraries of "
        "that time cannot resume otherwise.",
    ),
    Patch(
        "lenient-scheduler",
        Scope.SCRIPT,
        ["torch.optim.lr_scheduler:LRScheduler"],
        "For a report from before torch 2.10, a scheduler may count groups that DeepSpeed dropped.",
    ),
    Patch(
        "dynamo-before-init",
        Scope.SCRIPT,
        [f"{_PARTITIONING}:Init.__enter__"],
        "For a report from before torch 2.13, the first optimizer may be built inside `zero.Init`.",
    ),
    Patch(
        "eager-helpers",
        Scope.CPU_SCRIPT,
        ["torch:compile"],
        "Muon's update and Liger's losses would need a C++ compiler, and minutes to compile.",
    ),
    Patch(
        "gloo-for-nccl",
        Scope.CPU_SCRIPT,
        [
            *_in("torch.distributed", "init_process_group new_group barrier"),
            "deepspeed:init_distributed",
        ],
        "NCCL needs a GPU.",
    ),
    Patch(
        "cpu-mesh",
        Scope.CPU_SCRIPT,
        ["torch.distributed.device_mesh:DeviceMesh.__init__"],
        "A mesh of CUDA devices becomes one of CPUs.",
    ),
    Patch(
        "ddp-on-cpu",
        Scope.CPU_SCRIPT,
        ["torch.nn.parallel.distributed:DistributedDataParallel.__init__"],
        "Drops the devices of a model that the script compares ZeRO with.",
    ),
    Patch(
        "cpu-autocast",
        Scope.CPU_SCRIPT,
        ["torch.amp.autocast_mode:autocast.__init__"],
        "The script's CUDA autocast becomes the CPU's.",
    ),
    Patch(
        "fold-token-ids",
        Scope.TINY,
        _in("torch.nn.functional", "embedding cross_entropy nll_loss"),
        "Token ids that a script spells out would lie far beyond a stand-in's vocabulary.",
    ),
    Patch(
        "short-loaders",
        Scope.STEPS,
        ["torch.utils.data.dataloader:_BaseDataLoaderIter.__next__"],
        "Ends a script's own loop, and evaluation, after a few batches.",
    ),
]

_ACCELERATE = [
    Patch(
        "accelerate-ranks",
        Scope.CPU_SHIM,
        ["accelerate.state:PartialState.__init__"],
        "Unless told that it is on a CPU, accelerate takes every rank for process 0 of 1.",
        uses=["accelerate.state:AcceleratorState._shared_state"],
    ),
    Patch(
        "old-accelerate-type",
        Scope.CPU_SHIM,
        ["accelerate.state:PartialState.__init__"],
        "On a CPU it would train with DDP, although it was told to use DeepSpeed.",
        versions="accelerate<1.0.1",
    ),
    Patch(
        "state-for-load-state",
        Scope.TINY,
        ["accelerate.accelerator:Accelerator.load_state"],
        "Where the checkpoint does not exist, the state of that moment is saved and loaded.",
    ),
    Patch(
        "accelerate-config",
        Scope.SCRIPT,
        ["accelerate.utils.deepspeed:HfDeepSpeedConfig.__init__"],
        "Reads a config file as `--config` is read, and supplies one that is missing.",
    ),
    Patch(
        "evaluate-at-stage-0",
        Scope.SCRIPT,
        ["accelerate.utils.deepspeed:HfDeepSpeedConfig.is_zero3"],
        "Trainer builds an engine to evaluate with only at stage 3, so a script that does not "
        "train could not be tried without ZeRO.",
    ),
    Patch(
        "accelerate-stage",
        Scope.SCRIPT,
        ["accelerate.utils.deepspeed:HfDeepSpeedConfig.set_stage_and_offload"],
        "Sets the run's stage before anything decides whether to build models partitioned.",
    ),
    Patch(
        "accelerate-own-config",
        Scope.SCRIPT,
        ["accelerate.utils.dataclasses:DeepSpeedPlugin.__post_init__"],
        "Notes that a script's own dictionary overrides `--config`.",
    ),
]

_TRANSFORMERS = [
    Patch(
        "trainer-use-cpu",
        Scope.CPU_SHIM,
        [_ARGUMENTS],
        "Without a GPU, TrainingArguments accepts bf16 only together with use_cpu.",
    ),
    Patch(
        "no-empty-parameter-group",
        Scope.SHIM,
        ["transformers.trainer:Trainer.create_optimizer"],
        "DeepSpeed drops an empty group that the scheduler has counted, which new torch rejects.",
        versions="transformers<5.3",
        can_be_switched_off=True,
    ),
    Patch(
        "resume-from-stand-in",
        Scope.TINY,
        ["transformers.trainer:Trainer.train"],
        "A checkpoint that no tiny run made is replaced by one from a first run of the script.",
    ),
    Patch(
        "training-arguments",
        Scope.SCRIPT,
        [_ARGUMENTS],
        "Limits steps and sizes as the run asks, and drops what only a GPU can honour.",
    ),
    Patch(
        "pause-midway",
        Scope.TINY,
        ["transformers.trainer_callback:DefaultFlowCallback.on_step_end"],
        "A run that was cut short also evaluates and saves before its last step.",
    ),
    Patch(
        "mix-media",
        Scope.TINY,
        ["transformers.trainer:Trainer.get_train_dataloader"],
        "A few steps meet rows both with and without an image, though one kind is rare.",
    ),
    Patch(
        "backports",
        Scope.TINY,
        ["importlib.machinery:SourceFileLoader.get_code"],
        "When a fault is narrowed down, gives some functions the code of a later release.",
    ),
    Patch(
        "chosen-options",
        Scope.TINY,
        ["argparse:ArgumentParser.parse_known_args"],
        "Notes the options that were given, and leaves some out when a fault is narrowed down.",
    ),
    Patch(
        "chosen-keys",
        Scope.TINY,
        ["transformers.hf_argparser:HfArgumentParser.parse_dict"],
        "Does the same for arguments in YAML or JSON.",
    ),
    Patch(
        "chosen-fields",
        Scope.TINY,
        [_ARGUMENTS, "peft:LoraConfig.__post_init__"],
        "Does the same for the settings of Trainer and of LoRA.",
    ),
    Patch(
        "chosen-loading",
        Scope.TINY,
        [_FROM_PRETRAINED],
        "Does the same for the arguments of `from_pretrained`.",
    ),
    Patch(
        "trainer-batch-size",
        Scope.SCRIPT,
        ["transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig.trainer_config_process"],
        "The config's batch sizes were worked out for the reporter's number of GPUs.",
        versions="transformers>=4.33",
    ),
    Patch(
        "old-trainer-batch-size",
        Scope.SCRIPT,
        ["transformers.deepspeed:HfTrainerDeepSpeedConfig.trainer_config_process"],
        "Does the same where that class used to be.",
        versions="transformers<4.33",
    ),
    Patch(
        "allow-trainer-fp16",
        Scope.CPU_SCRIPT,
        ["transformers.training_args:get_xla_device_type"],
        "These releases refuse fp16 unless CUDA or XLA has a GPU.",
        versions="transformers>=4.22,<4.42",
    ),
    Patch(
        "allow-cpu-quantizing",
        Scope.CPU_SCRIPT,
        ["transformers.integrations.bitsandbytes:validate_bnb_backend_availability"],
        "These releases take bitsandbytes to need a GPU or Intel's extension.",
        versions="transformers>=4.45,<4.57",
    ),
    Patch(
        "model-arguments",
        Scope.CPU_SCRIPT,
        [_FROM_PRETRAINED, "transformers.modeling_utils:PreTrainedModel._from_config"],
        "Drops flash attention, and maps the model to the CPU.",
    ),
    Patch(
        "any-example-version",
        Scope.SCRIPT,
        ["transformers.utils:check_min_version"],
        "transformers' examples demand the `.dev` build that they came with, which is no release.",
    ),
    Patch(
        "absent-versions",
        Scope.TINY,
        ["transformers.utils.versions:require_version"],
        "A script may check the version of a package that it never calls, as it may import one.",
    ),
    Patch(
        "old-pytest-for-examples",
        Scope.SCRIPT,
        ["_pytest.doctest:DoctestItem"],
        "Examples import `testing_utils`, which takes a name that the stack's pytest has dropped.",
        versions="transformers<4.38",
    ),
    Patch(
        "watch-loads",
        Scope.SCRIPT,
        [_FROM_PRETRAINED],
        "Notes each model, so that a save of it can be held to its weights.",
    ),
    Patch(
        "small-rollouts",
        Scope.TINY,
        ["trl.trainer.ppo_config:PPOConfig.__post_init__"],
        "The first PPOTrainer has arguments of its own, and generates for hundreds of rows a step.",
        versions="trl>=0.4.2,<0.12",
    ),
    Patch(
        "few-shared-layers",
        Scope.TINY,
        ["trl.models.modeling_base:create_reference_model"],
        "A twin has fewer layers than a script may share with its reference model.",
        versions="trl>=0.4,<0.25",
    ),
    Patch(
        "watch-resizing",
        Scope.TINY,
        ["transformers.modeling_utils:PreTrainedModel.resize_token_embeddings"],
        "After it, the ids of added tokens are not folded into a stand-in's vocabulary.",
    ),
    Patch(
        "check-resizing",
        Scope.SCRIPT,
        ["transformers.modeling_utils:PreTrainedModel.resize_token_embeddings"],
        "Holds the rows that were kept to their earlier values.",
    ),
    Patch(
        "end-texts",
        Scope.TINY,
        ["transformers.generation.utils:GenerationMixin._get_logits_processor"],
        "A random model ends a text at once or never, so all ranks would finish together.",
    ),
    Patch(
        "room-to-generate",
        Scope.TINY,
        ["transformers.generation.utils:GenerationMixin.generate"],
        "In a stand-in's characters, a prompt may be longer than the script's `max_length`.",
    ),
    Patch(
        "short-sequences",
        Scope.TINY,
        ["transformers.trainer:Trainer._prepare_inputs"],
        "A twin keeps the vocabulary, so long sequences would give huge logits.",
    ),
    Patch("twin-config", Scope.TINY, [_CONFIG_DICT], "Shrinks the config of a real model."),
    Patch(
        "twin-model",
        Scope.TINY,
        [_FROM_PRETRAINED],
        "Loads a random twin in place of a real model.",
        uses=_in(_PARTITIONING, "Init._post_init_method _orig_torch_empty"),
    ),
    Patch(
        "stand-in-config",
        Scope.TINY,
        [
            _CONFIG_DICT,
            "transformers.generation.configuration_utils:GenerationConfig.from_pretrained",
        ],
        "Answers for a model that cannot be had.",
    ),
    Patch(
        "stand-in-files",
        Scope.TINY,
        ["transformers.models.auto.auto_factory:find_adapter_config_file"],
        "The Auto classes look for an adapter before they read that config.",
        versions="transformers>=4.33",
        uses=["transformers.integrations.deepspeed:_hf_deepspeed_config_weak_ref"],
    ),
    Patch(
        "stand-in-commit",
        Scope.TINY,
        ["transformers.models.auto.auto_factory:cached_file"],
        "They also ask the Hub for the model's commit.",
        versions="transformers>=4.33,<5.18",
    ),
    Patch(
        "stand-in-revision",
        Scope.TINY,
        ["transformers.models.auto.auto_factory:resolve_revision"],
        "Later releases do that through another function.",
        versions="transformers>=5.18",
    ),
    Patch(
        "stand-in-extractor",
        Scope.TINY,
        [
            "transformers.feature_extraction_utils:FeatureExtractionMixin.from_pretrained",
            "transformers.models.auto.feature_extraction_auto:AutoFeatureExtractor.from_pretrained",
        ],
        "Gives a speech model that cannot be had its type's feature extractor.",
    ),
    Patch(
        "stand-in-image-processor",
        Scope.TINY,
        ["transformers.image_processing_utils:BaseImageProcessor.from_pretrained"],
        "A script that loads one by its class gets its defaults, at the stand-in's image size.",
    ),
    Patch(
        "stand-in-tokenizer",
        Scope.TINY,
        _TOKENIZERS,
        "Gives such a name a tokenizer of single characters, or its type's processor around one.",
    ),
]

_PEFT = [
    Patch(
        "watch-merges",
        Scope.SCRIPT,
        ["peft.tuners.tuners_utils:check_adapters_to_merge"],
        "Notes a merge into placeholders, which can lose the adapter without an error.",
        versions="peft>=0.9",
    ),
    Patch(
        "stand-in-adapter",
        Scope.TINY,
        ["peft.peft_model:PeftModel.from_pretrained"],
        "An adapter that cannot be had becomes a LoRA.",
    ),
    Patch(
        "stand-in-adapter-config",
        Scope.TINY,
        ["peft:PeftConfig.from_pretrained"],
        "Scripts and peft's Auto classes read its config first, to learn its base model.",
    ),
    Patch(
        "stand-in-further-adapter",
        Scope.TINY,
        ["peft.peft_model:PeftModel.load_adapter"],
        "So does a second one.",
        versions="peft>=0.3",
    ),
    Patch(
        "stand-in-targets",
        Scope.TINY,
        ["peft.peft_model:PeftModel.__init__"],
        "An adapter for layers that a stand-in lacks goes on its linear layers.",
    ),
    Patch(
        "read-no-real-adapter",
        Scope.TINY,
        ["peft.peft_model:load_peft_weights"],
        "A real adapter would not fit a twin, so its file is not read.",
        versions="peft>=0.5",
    ),
    Patch(
        "load-no-real-adapter",
        Scope.TINY,
        ["peft.peft_model:set_peft_model_state_dict"],
        "Random weights of the twin's sizes are loaded in its place.",
        uses=["peft:get_peft_model_state_dict"],
    ),
    Patch(
        "stand-in-exists",
        Scope.TINY,
        ["peft.utils.save_and_load:check_file_exists_on_hf_hub"],
        "Saving an adapter asks the Hub for the config of its base, which a stand-in lacks.",
        versions="peft>=0.9",
    ),
    Patch(
        "old-stand-in-exists",
        Scope.TINY,
        ["peft.utils.save_and_load:file_exists"],
        "These releases ask through another function.",
        versions="peft>=0.8,<0.9",
    ),
]

_DIFFUSERS = [
    Patch(
        "watch-denoisers",
        Scope.SCRIPT,
        [_DIFFUSERS_MODEL],
        "Notes each of diffusers' models, so that a save of it can be held to its weights.",
        versions="diffusers>=0.12",
    ),
    Patch(
        "any-diffusers-version",
        Scope.SCRIPT,
        ["diffusers.utils:check_min_version"],
        "Its examples demand the `.dev` build that they came with, which is no release.",
        versions="diffusers>=0.12",
    ),
    Patch(
        "stand-in-pipeline",
        Scope.TINY,
        [
            "diffusers.configuration_utils:ConfigMixin.load_config",
            _DIFFUSERS_MODEL,
            f"{_PIPELINE}.from_pretrained",
        ],
        "Loads a small random pipeline, or a part of one, in place of a real one.",
        versions="diffusers>=0.12",
    ),
    Patch(
        "pipeline-parts",
        Scope.TINY,
        [
            _CONFIG_DICT,
            _FROM_PRETRAINED,
            "transformers.models.auto.auto_factory:_BaseAutoModelClass.from_pretrained",
            *_TOKENIZERS,
        ],
        "Does the same for its text encoders and tokenizers.",
    ),
    Patch(
        "pipeline-files",
        Scope.TINY,
        ["huggingface_hub.file_download:hf_hub_download", "huggingface_hub.hf_api:model_info"],
        "Scripts read its configs and the list of its files to tell what it has.",
    ),
    Patch(
        "no-xformers",
        Scope.CPU_SCRIPT,
        [
            "diffusers.models.modeling_utils:ModelMixin.enable_xformers_memory_efficient_attention",
            f"{_PIPELINE}.enable_xformers_memory_efficient_attention",
        ],
        "xformers needs a GPU.",
        versions="diffusers>=0.12",
    ),
    Patch(
        "short-pipelines",
        Scope.TINY,
        [f"{_PIPELINE}.register_modules"],
        "Has a pipeline make small images, in few steps.",
        versions="diffusers>=0.12",
    ),
]

_LIGHTNING = [
    Patch(
        "lightning-strategy",
        Scope.CPU_SHIM,
        [
            *(f"{each}.root_device" for each in _STRATEGIES),
            *(f"{each}.strategies.deepspeed:CUDAAccelerator" for each in _FABRIC + _PYTORCH),
        ],
        "Lightning's DeepSpeed strategy refuses a CPU, and needs a device with an index.",
        uses=["lightning.fabric.strategies.deepspeed:_validate_device_index_selection"],
    ),
    Patch(
        "lightning-config",
        Scope.SCRIPT,
        [f"{each}.__init__" for each in _STRATEGIES],
        "Gives the strategy the run's config and stage.",
    ),
    Patch(
        "lightning-devices",
        Scope.SCRIPT,
        [*_LIGHTNING_TRAINERS, *(f"{each}.fabric:Fabric.__init__" for each in _FABRIC)],
        "Sets `accelerator`, `devices` and `num_nodes` to match the world.",
    ),
    Patch(
        "lightning-resume-from-stand-in",
        Scope.TINY,
        [f"{each}.trainer.trainer:Trainer.fit" for each in _PYTORCH],
        "A checkpoint that does not exist is replaced by one from a first run of the script.",
    ),
    Patch(
        "lightning-steps",
        Scope.STEPS,
        _LIGHTNING_TRAINERS,
        "Stops after a few steps, and has the checkpoint callbacks save then.",
    ),
]

_HUB = [
    Patch(
        "skip-hub-writes",
        Scope.TINY,
        _in("huggingface_hub.hf_api", "HfApi.create_commit HfApi.create_repo api RepoUrl"),
        "These and the other methods that write do nothing, so that the script goes on.",
    ),
    Patch(
        "stand-in-snapshot",
        Scope.TINY,
        ["huggingface_hub._snapshot_download:snapshot_download"],
        "Gives a script the folder of a stand-in, or a real model's files without its weights.",
    ),
    Patch(
        "stand-in-weights",
        Scope.TINY,
        ["torch:load", "safetensors.torch:load_file"],
        "The poster's own file of weights is not here, and the script loads it into a module.",
    ),
    Patch(
        "stand-in-state",
        Scope.TINY,
        ["torch.nn.modules.module:Module.load_state_dict"],
        "A stand-in's file has transformers' keys, and the real one had those of the script's.",
    ),
    Patch(
        "stand-in-download",
        Scope.TINY,
        ["huggingface_hub.file_download:hf_hub_download"],
        "Gives it a stand-in's file, and a twin's weights in place of the real ones.",
    ),
    Patch(
        "stand-in-listing",
        Scope.TINY,
        _in("huggingface_hub.hf_api", "HfApi.list_repo_files list_repo_files"),
        "Scripts tell an adapter from a model by its files.",
    ),
    Patch(
        "empty-model-card",
        Scope.TINY,
        ["huggingface_hub.repocard:RepoCard.load"],
        "A repository that was not really created has no card to load.",
    ),
    Patch(
        "keep-hub-token",
        Scope.TINY,
        _in("huggingface_hub._login", "login interpreter_login notebook_login logout"),
        "The stored token is the user's.",
    ),
    Patch(
        "no-wandb",
        Scope.TINY,
        _in("wandb.sdk.wandb_init", "init") + _in("wandb.sdk.wandb_login", "login"),
        "A script's own `mode` or key would override the variable that disables wandb.",
    ),
    Patch(
        "skip-dataset-push",
        Scope.TINY,
        [
            "datasets.arrow_dataset:Dataset.push_to_hub",
            "datasets.dataset_dict:DatasetDict.push_to_hub",
        ],
        "Nothing is uploaded.",
    ),
    Patch(
        "skip-stream-push",
        Scope.TINY,
        [
            "datasets.iterable_dataset:IterableDataset.push_to_hub",
            "datasets.dataset_dict:IterableDatasetDict.push_to_hub",
        ],
        "Nothing is uploaded.",
        versions="datasets>=4",
    ),
]

_DATA = [
    Patch(
        "stand-in-data",
        Scope.TINY,
        _in("datasets.load", "load_dataset load_from_disk"),
        "Gives a stand-in for a data set that cannot be had, or that `--data` names.",
    ),
    Patch(
        "stand-in-metric",
        Scope.TINY,
        ["evaluate.loading:load"],
        "A metric is code from the Hub, and says nothing of a random model.",
    ),
    Patch(
        "stand-in-old-metric",
        Scope.TINY,
        ["datasets.load:load_metric"],
        "The same, where datasets still has metrics.",
        versions="datasets<3",
    ),
    Patch(
        "stand-in-columns",
        Scope.TINY,
        _in(
            "datasets.arrow_dataset",
            "Dataset.map Dataset.filter Dataset.select Dataset.__getitem__ Dataset.remove_columns "
            "Dataset.rename_column Dataset.rename_columns Dataset.train_test_split",
        ),
        "A stand-in gains each column that the script asks it for. No data gets workers.",
    ),
    Patch(
        "stand-in-chosen-columns",
        Scope.TINY,
        ["datasets.arrow_dataset:Dataset.select_columns"],
        "The same where the script keeps only some columns.",
        versions="datasets>=2.10",
    ),
    Patch(
        "decoded-sounds",
        Scope.TINY,
        [
            "datasets.arrow_dataset:Dataset.cast_column",
            "datasets.iterable_dataset:IterableDataset.cast_column",
        ],
        "A stand-in's sounds are decoded already.",
    ),
    Patch(
        "stand-in-rows",
        Scope.TINY,
        ["datasets.arrow_dataset:Dataset.__iter__"],
        "So does each row that the script takes from it.",
    ),
    Patch(
        "stand-in-features",
        Scope.TINY,
        ["datasets.arrow_dataset:Dataset.features", "datasets.arrow_dataset:Dataset.column_names"],
        "It describes such a column too, lists one that the script demands, and names the classes "
        "of a label.",
    ),
    Patch(
        "copied-stand-in",
        Scope.TINY,
        ["datasets.arrow_dataset:Dataset.from_dict"],
        "A data set that the script builds from a stand-in's cells gains columns as that does.",
    ),
    Patch(
        "stand-in-splits",
        Scope.TINY,
        ["datasets.dataset_dict:DatasetDict.__getitem__"],
        "It also has any split that the script asks for.",
    ),
    Patch(
        "stand-in-data-files",
        Scope.TINY,
        ["builtins:open", "io:open"],
        "A data file that is missing, or that `--data` names, is read from its stand-in.",
    ),
    Patch(
        "llamafactory-data",
        Scope.TINY,
        _in("llamafactory.data.loader", "get_dataset get_dataset_list"),
        "LLaMA-Factory looks its data sets up in a list of its own, before `datasets` sees them.",
    ),
    Patch(
        "axolotl-config",
        Scope.SCRIPT,
        ["axolotl.utils.config:validate_config"],
        "axolotl looks for its data, and demands its kernels, before any library sees them.",
    ),
    Patch(
        "axolotl-bf16",
        Scope.CPU_SCRIPT,
        ["axolotl.utils.config:is_torch_bf16_gpu_available"],
        "Without a GPU, `bf16: auto` would mean fp16.",
    ),
    Patch(
        "llamafactory-reward-head",
        Scope.TINY,
        ["llamafactory.train.trainer_utils:load_valuehead_params"],
        "PPO reads a value head from beside the reward adapter, and a real one fits no twin.",
    ),
    Patch(
        "llmtuner-data",
        Scope.TINY,
        _in(
            "transformers.hf_argparser",
            "HfArgumentParser.parse_args_into_dataclasses HfArgumentParser.parse_dict",
        ),
        "Up to 0.7, LLaMA-Factory reads its list of data sets from the folder in its arguments.",
    ),
    Patch(
        "llmtuner-reward-head",
        Scope.TINY,
        ["llmtuner.train.utils:load_valuehead_params"],
        "As `llamafactory-reward-head`, for the package's earlier name.",
        versions="llmtuner>=0.3.3",
    ),
    Patch(
        "torchvision-without-ops",
        Scope.SCRIPT,
        ["torchvision.extension:_has_ops"],
        "PyPI's build cannot load its ops beside a CPU build of torch, and then fails to import. "
        "Image processors use none of them.",
    ),
    Patch(
        "torchvision-video-reader",
        Scope.SCRIPT,
        ["torchvision.io:read_image"],
        "Older releases of datasets import a class that torchvision has dropped, to test for it.",
    ),
    Patch(
        "llamafactory-audio",
        Scope.SCRIPT,
        ["llamafactory:__version__"],
        "It imports torchaudio, which is built for one torch, even to train on text.",
    ),
]

_LAUNCHERS = [
    Patch(
        "catch-torchrun",
        Scope.LAUNCHER,
        ["torch.distributed.run:run"],
        "Takes the script, arguments and environment that torchrun would start.",
    ),
    Patch(
        "catch-programs",
        Scope.LAUNCHER,
        ["subprocess:Popen.__init__", "os:execvpe"],
        "Does the same where a launcher starts Python, or another launcher.",
    ),
    Patch(
        "idle-arguments",
        Scope.LAUNCHER,
        [_ARGUMENTS],
        "trl's command builds the script's arguments, which would look for GPUs and files.",
    ),
    Patch(
        "one-machine",
        Scope.LAUNCHER,
        ["accelerate.commands.launch:_validate_launch_command"],
        "Keeps `accelerate launch` from reaching for other machines, and gives it a tidied config.",
    ),
]

_PYTHON = [
    Patch(
        "shared-socket-folder",
        Scope.WATCH,
        [f"{each}.process:current_process" for each in ("multiprocessing", "multiprocess")],
        "DataLoader workers would each make a folder for sockets, and leave it when killed.",
    ),
    Patch(
        "local-rank-argument",
        Scope.SCRIPT,
        ["argparse:ArgumentParser.parse_known_args"],
        "Sets `--local_rank`, as the deepspeed launcher does, and lowers lengths in a tiny run. "
        "It turns Liger off where that cannot run.",
    ),
    Patch(
        "no-liger-in-yaml",
        Scope.CPU_SCRIPT,
        ["transformers.hf_argparser:HfArgumentParser.parse_dict"],
        "Turns Liger off where it cannot run.",
    ),
    Patch(
        "liger-device",
        Scope.CPU_SCRIPT,
        ["liger_kernel.utils:infer_device"],
        "Without a GPU it would ask for `torch.hip`, which does not exist.",
        versions="liger-kernel==0.5.4",
    ),
    Patch(
        "interpret-in-fp32",
        Scope.CPU_SCRIPT,
        ["triton.runtime.interpreter:GridExecutor.__call__"],
        "Triton's interpreter would calculate with the bits of bf16 as if they were integers.",
        versions=INTERPRETER,
    ),
    Patch(
        "interpret-empty-reads",
        Scope.CPU_SCRIPT,
        ["triton.runtime.interpreter:InterpreterBuilder.create_masked_load"],
        "A kernel that reads a placeholder raises, in place of a segmentation fault.",
        versions=INTERPRETER,
    ),
    Patch(
        "interpret-floats",
        Scope.CPU_SCRIPT,
        ["triton.runtime.interpreter:_implicit_cvt"],
        "A compiled kernel gets a float as a tensor, and an interpreted one would not.",
        versions=INTERPRETER,
        uses=["triton.runtime.interpreter:TensorHandle"],
    ),
    Patch(
        "interpret-libdevice",
        Scope.CPU_SCRIPT,
        _in("triton.language.extra.libdevice", "rsqrt tanh"),
        "The interpreter has none of libdevice's functions, and Liger calls these two.",
        versions=INTERPRETER,
    ),
    Patch(
        "own-datasets",
        Scope.TINY,
        ["torch.utils.data.dataset:Dataset"],
        "A script's own class may read files of a format that no stand-in has.",
    ),
    Patch(
        "absent-packages",
        Scope.TINY,
        ["builtins:__import__"],
        "A package that the script imports and that is not installed fails only when it is called.",
    ),
    Patch(
        "output-folders",
        Scope.TINY,
        ["builtins:open", "io:open", "os:makedirs"],
        "Makes a log's folder, lets all ranks make one, and gives a stand-in any file of a model.",
    ),
    Patch(
        "granted-inputs",
        Scope.TINY,
        [*_in("posixpath", "exists isdir isfile"), *_in("pathlib", "Path.exists Path.is_dir")],
        "A script that insists on a model's or an adapter's files goes on to load their stand-in.",
    ),
    Patch(
        "unhashable-defaults",
        Scope.SCRIPT,
        ["dataclasses:_get_field"],
        "Up to Python 3.10, a dataclass took any default but a list, a dictionary or a set.",
    ),
    Patch(
        "watch-files",
        Scope.SCRIPT,
        ["sys:addaudithook"],
        "An audit hook notes the files that a script writes, and guards older ones in a tiny run.",
    ),
    Patch(
        "screen-requests",
        Scope.TINY,
        _in("ssl", "socket.send socket.sendall SSLSocket.send SSLSocket.write SSLObject.write"),
        "Refuses any HTTP request that could change the Hub.",
    ),
]

PATCHES = {
    patch.name: patch
    for group in (
        *(_DEEPSPEED, _OLD_DEEPSPEED, _TORCH, _ACCELERATE, _TRANSFORMERS, _PEFT, _LIGHTNING),
        *(_DIFFUSERS, _HUB, _DATA, _LAUNCHERS, _PYTHON),
    )
    for patch in group
}
