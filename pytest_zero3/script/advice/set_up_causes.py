"""The exceptions of an engine that was set up wrongly. The first that fits is taken."""

from __future__ import annotations

from pytest_zero3.script.advice.cause import ON_START, OR_A_LIBRARY, Cause

#: The trait of a run with an engine below stage 3 around partitioned parameters.
PARTITIONED_BELOW_3 = "partitioned_below_3"

_INIT_BELOW_3 = Cause(
    r"^RuntimeError: .*(matrix|-D\b|size|shape)",
    "",
    "zero.Init has partitioned the parameters, and only an engine at stage 3 gathers them",
    "build the model outside zero.Init, which accelerate's zero3_init_flag also enters, or use "
    "stage 3",
    needs_stage_3=False,
    trait=PARTITIONED_BELOW_3,
)
_EARLY_SAVE = Cause(
    r"'Accelerator' object has no attribute 'deepspeed_config'",
    "",
    "Trainer.save_model asks the engine for the weights, and there is none until train() has begun",
    f"save after train(), or from a callback's on_train_begin; {OR_A_LIBRARY}",
    needs_stage_3=False,
)
CAUSES = [
    Cause(
        r"^ValueError: zip\(\) argument 2 is longer",
        r"/optim/lr_scheduler\.py ",
        "DeepSpeed removed an empty parameter group after the scheduler had recorded a rate for "
        "each, which torch refuses from 2.10 on; with LoRA, the group without decay is empty",
        "leave empty parameter groups out when you create the optimizer",
        needs_stage_3=False,
    ),
    Cause(
        r"^TypeError: Signature mismatch between <function get_new_tensor_fn_for_dtype",
        "",
        "from torch 2.13 on, torch._dynamo cannot be imported while zero.Init has replaced "
        "Tensor.__new__, and torch imports it when it builds its first optimizer",
        "import torch._dynamo before zero.Init",
    ),
    Cause(
        r"train_batch_size is not equal to",
        "",
        "train_batch_size must be the micro-batch times the accumulation times the ranks, and "
        "DeepSpeed counts one rank until its own communication has been started",
        "remove train_batch_size from the config; if the last factor is not the number of ranks, "
        "call deepspeed.init_distributed() before any model is built",
        needs_stage_3=False,
    ),
    Cause(
        r"(Gradient accumulation steps|Micro batch size per gpu): 0 has to be greater",
        "",
        "train_batch_size counts the rows of all ranks, and is less than one micro-batch on each",
        "make train_batch_size a multiple of the micro-batch times the number of ranks",
        needs_stage_3=False,
    ),
    Cause(
        r"has `None` as batch size|to pass at least one of training or evaluation dataloaders"
        r"|must specify a training or evaluation dataloader",
        "",
        "accelerate takes DeepSpeed's micro-batch from a DataLoader that is prepared with the "
        "model; there is none, or it has a batch_sampler and so no batch_size",
        "write train_micro_batch_size_per_gpu as a number in the config, or before prepare() in "
        "accelerator.state.deepspeed_plugin.deepspeed_config",
        needs_stage_3=False,
    ),
    Cause(
        r"can't use same `Accelerator\(\)` instance with multiple models",
        "",
        "under DeepSpeed an Accelerator builds one engine, around one model, and prepare() was "
        "given several",
        "put the models that train into one nn.Module whose forward calls them, and prepare that; "
        "leave frozen ones out of prepare()",
        needs_stage_3=False,
    ),
    Cause(
        r"cannot specify an? (optimizer|scheduler) in the config file and in the code",
        "",
        "the DeepSpeed config has a section for it, and the code builds one too, as GaLore, LoRA+ "
        "and other special optimizers do",
        'remove the "optimizer" and "scheduler" sections from the config',
        needs_stage_3=False,
    ),
    Cause(
        r"Found `optimizer` configured in the DeepSpeed config, but no `scheduler`",
        "",
        "this Trainer cannot put a scheduler of its own on an optimizer that DeepSpeed builds",
        'remove "optimizer" from the DeepSpeed config, or add a "scheduler" to it',
        needs_stage_3=False,
    ),
    Cause(
        r"Passing `optimizers` is not allowed if",
        "",
        "this Trainer takes no ready-made optimizer under DeepSpeed, as LoRA+ and GaLore pass one",
        f"build it in create_optimizer of a subclass of Trainer, and pass none; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"DeepSpeed config values that mismatch TrainingArguments",
        "",
        "the DeepSpeed config, or the mixed_precision of accelerate's YAML, gives other values "
        "than Trainer's arguments",
        'give Trainer the same values, or write "auto" for each key that the error lists',
        needs_stage_3=False,
    ),
    Cause(
        r"`zero_optimization\.(prefetch_bucket_size|param_persistence_threshold)` not found in kw",
        "",
        'DeepSpeed takes that key with or without stage3_ before it, but "auto" is filled in only '
        "under the longer name",
        "put stage3_ before the key's name",
        needs_stage_3=False,
    ),
    Cause(
        r"not found in kwargs\. Please specify \S+ without `auto`",
        "",
        'nothing here fills in that "auto": Trainer does so only for the model that it trains, and '
        "accelerate only from a DummyOptim or DummyScheduler",
        "write the value in the config, or remove that section",
        needs_stage_3=False,
    ),
    Cause(
        r"has neither `hidden_size` nor `hidden_sizes`",
        "",
        'the bucket sizes that are "auto" are worked out from model.config.hidden_size, and this '
        "model's config keeps its width elsewhere",
        f"write those sizes as numbers, or set model.config.hidden_size; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"^TypeError: .*'str'",
        r"/runtime/config\.py (_batch_assertion|_set_batch_related_parameters) [^\n]*\Z",
        'DeepSpeed got a batch size that is text, as "auto" is where a model is built under '
        "zero.Init before Trainer or accelerate has filled that in",
        f"write the batch sizes and the accumulation as numbers; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"stage3_prefetch_bucket_size\s+Input should be a valid integer",
        "",
        "deepspeed from 0.15 on refuses a fraction, and 0.9 times the width squared is often one; "
        'transformers before 4.45 fills that in for "auto"',
        'give stage3_prefetch_bucket_size a whole number, as with int(); for "auto", upgrade '
        "transformers to 4.45.0 and accelerate to 0.34.0, or use deepspeed 0.14.5",
        way_past=("transformers<4.45", "deepspeed==0.14.5"),
    ),
    Cause(
        r"^TypeError: new_empty\(\)",
        r"partition_parameters\.py new_tensor [^\n]*\Z",
        "zero.Init replaces torch.Tensor(...) with a function that takes a shape, and this call "
        "gives it values",
        f"write torch.tensor(...) there; {OR_A_LIBRARY}",
    ),
    Cause(
        r"type object '\w+' has no attribute '_old_init'|not properly set up for sharding by zero",
        "",
        "before deepspeed 0.10, zero.Init knows only the classes of modules that exist when it is "
        "entered, and this one was defined or first imported inside it",
        "define or import that class before zero.Init, or upgrade deepspeed to 0.10.0",
    ),
    Cause(
        r"^RecursionError",
        r"partition_parameters\.py wrapper [^\n]*hasattr[^\n]*\n\S+ __getattr__ ",
        "zero.Init asks a module for an attribute before its __init__ has run, and this class's "
        "__getattr__ passes that on to an inner module which it does not have yet",
        "wrap the model outside zero.Init, or have __getattr__ raise AttributeError for the inner "
        f"module's own name; {OR_A_LIBRARY}",
    ),
    Cause(
        r"When using `deepspeed_config_file`, the following accelerate config variables",
        "",
        "accelerate's YAML or command line names a DeepSpeed JSON, and also one of the settings "
        "that the error lists, most often mixed_precision",
        'remove those settings there, and give them in the JSON, as with "bf16": {"enabled": true}',
        needs_stage_3=False,
    ),
    Cause(
        r"deepspeed\.initialize requires a model",
        "",
        "an engine is asked for around None, as for the reference model that a LoRA run does not "
        "have",
        f"build an engine only for a model that exists; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"ZeRO-3 is enabled and is not compatible with `create_reference_model",
        "",
        "with no reference model given, trl would copy the trained one, whose parameters ZeRO-3 "
        "has partitioned",
        "load the model a second time with from_pretrained, and pass that as ref_model",
    ),
    _INIT_BELOW_3,
    # Older releases build no engine, and then zero.Init has made the run count as stage 3.
    _INIT_BELOW_3._replace(
        error=r"^KeyError: \d+$",
        place=r"stage_1_and_2\.py __init__ ",
        needs_stage_3=True,
        trait=None,
    ),
    Cause(
        r"^TypeError: .*'str'",
        r"/runtime/engine\.py _scheduler_from_config ",
        'the config\'s scheduler still has "auto" when this engine is built; Trainer fills that in '
        "only in train(), after trl has built the reference model's engine",
        'write numbers in the config\'s "scheduler" section, or remove that section',
        needs_stage_3=False,
    ),
    _EARLY_SAVE,
    _EARLY_SAVE._replace(error="no attribute 'save_checkpoint'", place=r"trainer\.py save_model "),
    Cause(
        r"zero stage \d requires an optimizer",
        "",
        "stages 1 and 2 partition only what an optimizer needs, and this engine was given none, "
        "as with a reference, reward or teacher model",
        f"give that model's engine stage 0 in a config of its own; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"ZeRO inference only makes sense",
        "",
        "Trainer evaluates before it has trained, and at stages 1 and 2 it builds an engine only "
        "for training",
        f"{ON_START}; to evaluate alone, use stage 3 or no DeepSpeed",
        needs_stage_3=False,
    ),
    Cause(
        r"ZeRO-Offload with a client provided optimizer \(<class 'deepspeed\.[\w.]*DeepSpeedCPU",
        "",
        "this release's check of an offloaded optimizer leaves out that one of DeepSpeed's own CPU "
        "optimizers",
        'set "zero_force_ds_cpu_optimizer": false',
        needs_stage_3=False,
    ),
    Cause(
        r"ZeRO-Offload with a client provided optimizer",
        "",
        "with the optimizer offloaded, DeepSpeed refuses any but its own CPU optimizers",
        'use deepspeed.ops.adam.DeepSpeedCPUAdam, or set "zero_force_ds_cpu_optimizer": false',
        needs_stage_3=False,
        # That check came in the release which takes the place of older ones.
        way_past=("deepspeed==0.8.3", "deepspeed==0.8.2"),
    ),
    Cause(
        r"^(ValueError: max\(\) |IndexError)",
        r"/stage3\.py (<listcomp> max\(\[|get_grad_norm_direct dtype=gradients\[0\])",
        "one of the optimizer's groups holds only frozen parameters, as that without weight decay "
        "does under LoRA",
        "give the optimizer only parameters that train, in groups that are not empty",
    ),
    Cause(
        r"^(StopIteration|IndexError: list index out of range|ValueError: max\(\) )"
        r"|expected a non-empty list of Tensors",
        r"/runtime/(zero/stage(3|_1_and_2)|bf16_optimizer|fp16/\w+)\.py __init__ ",
        "the optimizer holds no parameter that requires a gradient; a config's optimizer section "
        "builds one for each engine, also for a frozen reference model's",
        "unfreeze what is to be trained before the engine is built, and load an adapter with "
        "is_trainable=True; for a frozen model, remove that section",
        needs_stage_3=False,
    ),
    Cause(
        r"'Parameter' object has no attribute '(ds_\w+|partition_numel)'",
        r"/runtime/zero/stage3\.py __init__ ",
        "the optimizer holds parameters that are not this model's, so ZeRO-3 has not partitioned "
        "them",
        "make every trained parameter part of the one module that the engine gets, and build the "
        "optimizer from that module last",
    ),
    Cause(
        r"^KeyError: (tensor\(|Parameter containing)",
        r"stage_1_and_2\.py _create_param_mapping ",
        "the optimizer holds parameters that are not this model's; of several models, an old "
        "accelerate's prepare() gives the engine only the last",
        "make every trained parameter part of the one module that the engine gets",
        needs_stage_3=False,
    ),
    Cause(
        r"'DeepSpeedZeRoOffload' object has no attribute '_register_hooks_recursively'",
        "",
        "after generating, trl before 0.16 puts ZeRO-3's hooks back through a method that "
        "deepspeed 0.16.4 renamed",
        "upgrade trl to 0.16.0, or use deepspeed 0.16.3",
    ),
    Cause(
        r"^ValidationError: \d+ validation errors? for DeepSpeed\w*Config",
        "",
        "the DeepSpeed config has a key that this release does not know, or a value of the wrong "
        "kind; the error lists them",
        f"remove each such key, or give it the kind of value that is asked for; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
]
