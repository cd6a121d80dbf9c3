"""Ways to misuse an engine or a checkpoint. With ``fixed``, each follows its advice."""

import copy
import functools

import accelerate
import deepspeed
import safetensors.torch
import torch
import torch.distributed as dist
import transformers
from deepspeed.runtime.zero import GatheredParameters
from torch import nn
from torch.utils.checkpoint import checkpoint


def layers():
    return nn.Sequential(nn.Linear(9, 31), nn.Linear(31, 5))


def build(net, stage=3, trained=None, **more):
    """``trained`` is what the optimizer gets, or False for none."""
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **more}
    optimizer = None if trained is False else torch.optim.AdamW(trained or net.parameters())
    return deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0]


def step(engine, count=1):
    for _ in range(count):
        engine.backward(engine(torch.randn(2, 9)).square().sum())
        engine.step()
    return engine


def trainer(stage=3, config=(), **options):
    config = {"train_micro_batch_size_per_gpu": "auto", **dict(config)}
    config["zero_optimization"] = {"stage": stage}
    arguments = transformers.TrainingArguments(
        "out", deepspeed=config, max_steps=2, report_to=[], optim="adamw_torch", **options
    )
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 24}
    llama = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    rows = [dict.fromkeys(["input_ids", "labels"], torch.arange(4, 20))] * 8
    model = transformers.LlamaForCausalLM(llama)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)


class Recomputing(nn.Module):
    def __init__(self, times, reentrant, input_has_gradient=True):
        super().__init__()
        self.shared = nn.Linear(9, 9)
        self.settings = times, reentrant, input_has_gradient

    def forward(self, x):
        times, reentrant, input_has_gradient = self.settings
        x.requires_grad_(input_has_gradient)
        for _ in range(times):
            x = checkpoint(self.shared, x, use_reentrant=reentrant)
        return x


def batch_sizes(fixed):
    build(layers(), gradient_accumulation_steps=1, **{} if fixed else {"train_batch_size": 7})


def unlike_arguments(fixed):
    trainer(config={"gradient_accumulation_steps": "auto" if fixed else 4}).train()


def stage_2_without_optimizer(fixed):
    build(layers(), stage=0 if fixed else 2, trained=False)


def evaluation_first_at_stage_2(fixed):
    made = trainer(2, eval_on_start=fixed)
    if not fixed:
        made.evaluate()
    made.train()


def training_twice(fixed):
    (first := trainer()).train()
    (trainer() if fixed else first).train()


def engine_around_none(fixed):
    for model in [layers()] if fixed else [layers(), None]:
        build(model, trained=False)


def save_before_training(fixed):
    class Save(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            made.save_model("first")

    (made := trainer()).add_callback(Save)
    if not fixed:
        made.save_model("first")
    made.train()


def nothing_to_train(fixed):
    build(layers().requires_grad_(fixed))


def empty_group(fixed):
    net = layers()
    groups = [{"params": list(net.parameters())}, {"params": []}]
    optimizer = torch.optim.AdamW(groups[:1] if fixed else groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    given = {"optimizer": optimizer, "lr_scheduler": scheduler, "config": config}
    step(deepspeed.initialize(model=net, **given)[0])


def optimizer_of_another_model(fixed):
    net = layers()
    step(build(net, trained=list((net if fixed else layers()).parameters())))


def save_without_optimizer(fixed):
    engines = [build(layers()), build(layers(), trained=False)]
    for number, engine in enumerate(engines[:1] if fixed else engines):
        engine.save_checkpoint(f"engine-{number}")


def backward_without_optimizer(fixed):
    step(build(layers(), trained=None if fixed else False))


def late_head(fixed):
    net = layers()
    if fixed:
        net.append(nn.Linear(5, 5))
    engine = build(net)
    if not fixed:
        net.append(nn.Linear(5, 5))
    step(engine)


def late_copy(fixed):
    net = layers()
    early = copy.deepcopy(net)
    step(build(net))
    (early if fixed else copy.deepcopy(net))(torch.ones(9))


def second_engine(fixed):
    step(build(net := layers()))
    step(build(layers() if fixed else net), 3)


def late_read_outside(fixed):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.rare, self.calls = layers(), nn.Linear(9, 9), 0

        def forward(self, x):
            self.calls += 1
            return self.first(x.to(self.rare.weight.dtype) if self.calls > 1 else x)

    zero = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 1}
    engine = build(nn.Sequential(net := Net()), zero_optimization=zero)
    if fixed:
        deepspeed.zero.register_external_parameter(net, net.rare.weight)
    step(engine, 3)


def batch_too_small(fixed):
    step(build(layers(), train_batch_size=2 if fixed else 1))


def two_optimizers(fixed):
    section = {} if fixed else {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    own = trainer(config=section)
    net, loader = layers(), torch.utils.data.DataLoader(range(8))
    own.accelerator.prepare(net, torch.optim.SGD(net.parameters(), lr=0.1), loader)


def config_without_width(fixed):
    own = trainer()
    own.args.hf_deepspeed_config.config["zero_optimization"]["reduce_bucket_size"] = "auto"
    own.model.config = transformers.PretrainedConfig()
    if fixed:
        own.model.config.hidden_size = 16
    own.args.hf_deepspeed_config.trainer_config_finalize(own.args, own.model, 2)


def no_reference_model(fixed):
    import datasets
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    from pytest_zero3.tiny.tokenizer import build_tokenizer

    model = trainer().model
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3}}
    arguments = OnlineDPOConfig("out", deepspeed=config, report_to=[], bf16=False)
    OnlineDPOTrainer(
        model,
        ref_model=transformers.LlamaForCausalLM(model.config) if fixed else None,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["add"] * 8}),
        processing_class=build_tokenizer(),
    )


def gather_in_forward(fixed):
    class Net(nn.Linear):
        def forward(self, x):
            with GatheredParameters(self.weight, modifier_rank=0, enabled=not fixed):
                scale = self.weight.detach().norm()
            return super().forward(x) / scale

    step(build(nn.Sequential(Net(9, 31))))


def reduced_twice(fixed):
    step(build(Recomputing(2, reentrant=not fixed), stage=2))


def reduced_twice_at_stage_3(fixed):
    step(build(Recomputing(2, reentrant=not fixed)))


def loss_without_gradient(fixed):
    step(build(Recomputing(1, reentrant=True, input_has_gradient=fixed)))


def gradient_is_none(fixed):
    engine = build(net := layers())
    engine.backward(engine(torch.ones(9)).sum())
    weight = net[0].weight
    deepspeed.utils.safe_get_full_grad(weight).norm() if fixed else weight.grad.norm()


def pickled_module(fixed):
    engine = build(net := layers())
    engine.save_16bit_model("out") if fixed else torch.save(net, f"{dist.get_rank()}.pt")


def compiled_wrapper(fixed):
    net = layers()
    step(build((net.compile() or net) if fixed else torch.compile(net)))


def flat_buffer(fixed):
    build(net := layers(), stage=2)
    name = f"{dist.get_rank()}.safetensors"
    if fixed:
        safetensors.torch.save_file({k: v.clone() for k, v in net.state_dict().items()}, name)
    else:
        safetensors.torch.save_model(net, name)


def model_alone(fixed):
    trainer(2, save_only_model=not fixed).train()
    dist.barrier()
    trainer(2).train(resume_from_checkpoint=True)


def best_model_alone(fixed):
    built = trainer(
        2, eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True
    )
    # Later releases refuse the pair at the start, and Trainer's own check is not what is tested.
    built.args.save_only_model = not fixed
    built.train()


def other_stage(fixed):
    step(build(layers())).save_checkpoint("out")
    build(layers(), stage=3 if fixed else 2).load_checkpoint("out")


def other_size(fixed):
    engine = step(build(layers()))
    if not fixed:  # One world cannot change its size, so the files are given another.
        engine.seq_dp_world_size = 4
    engine.save_checkpoint("out")
    build(layers()).load_checkpoint("out")


def frozen_left_out(fixed):
    first, second = layers(), layers()
    for net in (first, second):
        net[0].requires_grad_(False)
    step(build(first)).save_checkpoint("out", exclude_frozen_parameters=True)
    build(second).load_checkpoint("out", load_module_strict=not fixed)


def frozen_otherwise(fixed):
    step(build(layers())).save_checkpoint("out")
    (net := layers())[0].requires_grad_(fixed)
    build(net).load_checkpoint("out")


def grouped_otherwise(fixed):
    step(build(layers())).save_checkpoint("out")
    net = layers()
    groups = [{"params": each.parameters()} for each in ([net] if fixed else net)]
    build(net, trained=groups).load_checkpoint("out")


def optimizer_state(fixed, stage=3, is_plain=False):
    engine = step(build(layers(), stage))
    if fixed:
        engine.save_checkpoint("out")
        assert build(layers(), stage).load_checkpoint("out")[0]
    else:
        into = torch.optim.AdamW(layers().parameters()) if is_plain else engine.optimizer
        into.load_state_dict(engine.optimizer.state_dict())


optimizer_state_at_stage_2 = functools.partial(optimizer_state, stage=2)
optimizer_state_for_torch = functools.partial(optimizer_state, stage=2, is_plain=True)


def prepared(**config):
    plugin = accelerate.DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False)
    plugin.deepspeed_config |= {"train_micro_batch_size_per_gpu": 1, **config}
    accelerator, net = accelerate.Accelerator(deepspeed_plugin=plugin), layers()
    return accelerator, accelerator.prepare(net, torch.optim.AdamW(net.parameters()))[0]


def unfilled_auto(fixed):
    prepared(steps_per_print=10 if fixed else "auto")


def auto_under_a_short_name(fixed):
    plugin = accelerate.DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False)
    plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = 1
    name = "stage3_prefetch_bucket_size" if fixed else "prefetch_bucket_size"
    plugin.deepspeed_config["zero_optimization"][name] = "auto"
    (net := layers()).config = transformers.LlamaConfig(hidden_size=320)
    accelerate.Accelerator(deepspeed_plugin=plugin).prepare(
        net, torch.optim.AdamW(net.parameters())
    )


def copy_of_placeholders(fixed):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        first, second = layers(), layers()
    build(second if fixed else copy.deepcopy(first), trained=False)(torch.ones(9))


def optimizer_for_a_frozen_model(fixed):
    section = {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    net = layers().requires_grad_(False)
    deepspeed.initialize(model=net, config=config | ({} if fixed else section))


def auto_batch_size(fixed):
    build(layers(), train_batch_size=2 if fixed else "auto", gradient_accumulation_steps=1)


def names_of_partitions(fixed):
    net = layers()
    names = {each: name for name, each in net.named_parameters()}
    optimizer = torch.optim.AdamW(net.parameters()) if fixed else build(net, stage=2).optimizer
    return [names[each] for each in optimizer.param_groups[0]["params"]]


class ForMatrices(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters := list(parameters), {"lr": 0.1})
        self.state.update({each: {"is_matrix": each.ndim == 2} for each in parameters})

    def step(self, closure=None):
        return [self.state[each]["is_matrix"] for each in self.param_groups[0]["params"]]


def optimizer_for_matrices(fixed):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    optimizer = (torch.optim.AdamW if fixed else ForMatrices)((net := layers()).parameters())
    config["zero_allow_untested_optimizer"] = True
    step(deepspeed.initialize(model=net, optimizer=optimizer, config=config)[0])


def optimizer_for_a_frozen_model_in_bf16(fixed):
    section = {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    section |= {"data_types": {"grad_accum_dtype": "fp32"}, "zero_optimization": {"stage": 1}}
    net = layers().requires_grad_(False)
    deepspeed.initialize(model=net, config=config | ({} if fixed else section))


def inference_mode(fixed):
    engine = step(build(layers()), 2)
    with torch.no_grad() if fixed else torch.inference_mode():
        engine(torch.randn(2, 9))
    step(engine, 2)


def second_side(fixed):
    weight = build(layers()).module[0].weight
    assert (weight.ds_shape[1] if fixed else weight.shape[1]) == 9


def layer_of_no_size(fixed):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        weight = (first := nn.Linear(9, 31)).weight
        net = nn.Sequential(first, nn.Linear(31, (weight.ds_shape if fixed else weight.shape)[0]))
    step(build(net))


def tensor_of_values(fixed):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        (net := layers()).register_buffer("half_", (torch.tensor if fixed else torch.Tensor)([0.5]))
    step(build(net))


def wrapper_under_init(fixed):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = layers()

        def __getattr__(self, name):
            try:
                return super().__getattr__(name)
            except AttributeError:
                if fixed and name == "inner":
                    raise
                return getattr(self.inner, name)

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32):
        Wrapper()


def hook_without_weights(fixed):
    def hook(models, weights, folder):
        if weights or not fixed:
            weights.pop()

    accelerator, _ = prepared()
    accelerator.register_save_state_pre_hook(hook)
    accelerator.save_state("out")


def engine_for_a_model(fixed):
    accelerator, model = prepared()
    if not isinstance(accelerator.unwrap_model(model) if fixed else model, nn.Sequential):
        raise ValueError(f"unexpected save model: {type(model)}")


def gather_at_stage_2(fixed):
    engine = step(build(layers(), stage=2))
    state = engine.module.state_dict() if fixed else engine._consolidated_16bit_state_dict()
    assert state["0.weight"].shape == (31, 9)


def hpz_without_optimizer(fixed):
    zero = {"stage": 3} if fixed else {"stage": 3, "zero_hpz_partition_size": 2}
    build(layers(), trained=False, zero_optimization=zero)


def optimizer_of_bare_model(fixed):
    engine = build(layers())
    assert (engine if fixed else engine.module).optimizer


def flag_for_a_section(fixed):
    zero = {"stage": 3, "offload_param": {"device": "none"} if fixed else True}
    step(build(layers(), zero_optimization=zero))


def hook_without_models(fixed):
    def hook(models, folder):
        if models or not fixed:
            next(iter(models), None).eval()

    accelerator, _ = prepared()
    accelerator.save_state("out")
    accelerator.register_load_state_pre_hook(hook)
    accelerator.load_state("out")


def batches_of_no_size(fixed):
    plugin = accelerate.DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False)
    accelerator, net = accelerate.Accelerator(deepspeed_plugin=plugin), layers()
    config = accelerator.state.deepspeed_plugin.deepspeed_config
    config["train_micro_batch_size_per_gpu"] = 2 if fixed else "auto"
    pairs = torch.utils.data.BatchSampler(range(8), 2, drop_last=False)
    loader = torch.utils.data.DataLoader(torch.zeros(8, 9), batch_sampler=pairs)
    accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)


def two_models(fixed):
    accelerator, _ = prepared()
    both = layers()
    accelerator.prepare(*[both] if fixed else both, torch.optim.AdamW(both.parameters()))


def optimizer_of_two_models(fixed):
    both = layers()
    build(both if fixed else both[1], stage=2, trained=list(both.parameters()))
