"""The exceptions of an engine that was used wrongly. The first that fits is taken."""

from __future__ import annotations

from pytest_zero3.script.advice.cause import ON_START, OR_A_LIBRARY, Cause

#: The trait of a script whose Trainer built an engine to evaluate with.
EVALUATED_FIRST = "evaluated_first"
#: That of one that raised inside a model which it had given to accelerate's ``prepare``.
IN_PREPARED = "in_prepared"

_TWO_DTYPES = (
    r"^(?=.*(same dtype|expected scalar type|should be the same))"
    r"(?=.*[Ff]loat\b)(?=.*(BFloat16|Half))"
)

_REDUCED_TWICE = Cause(
    r"has already been reduced",
    "",
    "ZeRO reduces each gradient once in a backward pass, and reentrant gradient checkpointing "
    "gives a module that runs twice two gradients",
    "pass gradient_checkpointing_kwargs={'use_reentrant': False}, or turn checkpointing off",
    needs_stage_3=False,
)
_LIFE = [
    Cause(
        r"expected there to be only one unique element",
        r"partition_parameters\.py all_gather_coalesced [^\n]*dtype",
        "the model has parameters of several dtypes, as with a quantized base, and this deepspeed "
        "gathers them as if they had one",
        "upgrade deepspeed to 0.12.3",
    ),
    Cause(
        r"^AttributeError: '\w+' object has no attribute '(train|eval)'",
        r"accelerate/optimizer\.py (train|eval) [^\n]*\Z",
        "Trainer from 4.45 on tells the optimizer when it trains, and accelerate 0.30 to 0.33 "
        "passes that on to one that has no such method",
        "upgrade accelerate to 0.34.0",
        needs_stage_3=False,
    ),
    Cause(
        r"^TypeError: Object of type Tensor is not JSON serializable",
        r"transformers/trainer\.py \w+ self\._maybe_log_save_evaluate\(tr_loss, grad_norm",
        "Trainer's log holds a tensor; transformers 4.38 puts DeepSpeed's grad_norm there as one",
        "upgrade transformers to 4.39.0, and call item() on any tensor that the script logs",
        needs_stage_3=False,
        way_past=("transformers<4.39", "transformers==4.39.0"),
    ),
    Cause(
        r"'DeepSpeedEngine' object has no attribute '_set_zero_group_parallelism'",
        "",
        "for hpZ, an engine without an optimizer calls a method that only the optimizer has",
        "remove zero_hpz_partition_size from that engine's config",
    ),
    Cause(
        r"consolidated_16bit_state_dict is only applicable|this function requires ZeRO-3 mode",
        "",
        "the engine is asked to gather its weights, which below stage 3 are not partitioned",
        "below stage 3, take engine.module.state_dict()",
        needs_stage_3=False,
    ),
    Cause(
        r"'NoneType' object has no attribute '(makedirs|create)'",
        r"/runtime/engine\.py save_checkpoint [^\n]*\Z",
        "a stage-3 engine that has no optimizer cannot write a checkpoint, and save_state asks "
        "that of every prepared model, frozen ones too",
        "call save_checkpoint only on the engines that train",
    ),
    Cause(
        r"'DeepSpeedZeRoOffload' object has no attribute|must provide optimizer during init",
        r"/runtime/engine\.py (backward|step) ",
        "this engine was built without an optimizer, so it is for inference alone",
        f"pass the optimizer to deepspeed.initialize or prepare() with the model; {ON_START}",
        needs_stage_3=False,
    ),
    Cause(
        r"'DeepSpeedZeRoOffload' object has no attribute",
        r"/runtime/engine\.py \w+ [^\n]*self\.optimizer\.[^\n]*\Z",
        "this engine was built without an optimizer, as for inference, and this method needs one",
        f"call it only on an engine that has an optimizer; {OR_A_LIBRARY}",
    ),
    Cause(
        r"must be 2-D|must be a matrix, got 1-D|vec \(0\)",
        " training_step ",
        "evaluate() or predict() came first and built an engine for inference, which train() "
        "keeps although it no longer gathers the weights",
        ON_START,
        trait=EVALUATED_FIRST,
    ),
    Cause(
        r"'NoneType' object has no attribute 'backward'",
        r"accelerator\.py backward [^\n]*deepspeed_engine_wrapped[^\n]*\Z",
        "accelerate holds no engine that trains: none was prepared with an optimizer, or an "
        "earlier train() or evaluate() has used it up",
        f"train once with each Trainer, and load the model anew for the next; {ON_START}",
        needs_stage_3=False,
    ),
    Cause(
        r"'Parameter' object has no attribute '(ds_\w+|partition_numel)'",
        r"/deepspeed/runtime/zero/",
        "ZeRO-3 meets a parameter that it never partitioned: one added to the model after the "
        "engine was built, or a deepcopy of a partitioned one",
        "add heads and adapters, and make copies, before the engine is built; under zero.Init, "
        "load the model a second time in place of a copy",
    ),
    Cause(
        r"size of (the )?tensor (a )?\([1-9]\d*\) must match",
        r"(?s)/generation/utils\.py (_sample|greedy_search|sample) "
        r".*(attn_weights \+|scaled_dot_product_attention)",
        "under ZeRO-3 a rank whose texts have ended goes on calling the model until all have, and "
        "its cache then outgrows its attention mask",
        f"have all ranks end together, with min_new_tokens at max_new_tokens; {OR_A_LIBRARY}",
    ),
    Cause(
        r"size of tensor a \([1-9]\d*\) must match the size of tensor b",
        r"(?s)/generation/utils\.py _sample .*(apply_rotary_pos_emb|causal_mask)",
        "under ZeRO-3 a rank whose texts have ended goes on calling the model until all have, and "
        "with no cache its positions then outgrow its tokens",
        "pass use_cache=True to generate, with gradient checkpointing off or the model in eval()",
    ),
    Cause(
        r"expected dtype \S+ for `end`",
        "(?i)muon",
        "a loaded checkpoint or the dtype of grad_accum_dtype has put Muon's momentum in fp32, "
        "while the gradients stay in 16 bits",
        "upgrade deepspeed to 0.19.7",
        needs_stage_3=False,
    ),
    Cause(
        r"tracing error at step",
        r"partitioned_param_coordinator\.py ",
        "the parameter that the error expects was first read outside its own module after ZeRO-3 "
        "had recorded their order, as in a branch that the first batch did not take; or generation "
        "has put a second set of hooks on the model",
        "before training, call deepspeed.zero.register_external_parameter(module_that_reads_it, "
        f"parameter); {OR_A_LIBRARY}",
    ),
    Cause(
        r"pop from an empty deque",
        r"partitioned_param_coordinator\.py ",
        "ZeRO-3's record of the order of modules does not fit this pass, as when a second engine "
        "or generation has put a second set of hooks on the model",
        f"build one engine for each model, and a new model for each further engine; {OR_A_LIBRARY}",
    ),
    Cause(
        r"still active in submodules|'active_sub_modules': \{\d",
        r"partition_parameters\.py __exit__ ",
        "leaving GatheredParameters frees a parameter that a module is still using, in or between "
        "its forward and backward",
        "drop GatheredParameters inside the forward of the module that owns the parameter, where "
        "it is whole already; elsewhere, gather after engine.step()",
    ),
    Cause(
        r"backward pass is invalid for module in evaluation mode",
        "",
        "a module is in evaluation mode, in which ZeRO-3 before deepspeed 0.15.4 refuses a "
        "backward pass; from_pretrained returns a model so, and Lightning from 2.2 on leaves it so",
        "call train() on that model before training, or upgrade deepspeed to 0.15.4",
    ),
    Cause(
        r"Inference tensors cannot be saved|[Ii]nplace update to inference tensor",
        "",
        "parameters that ZeRO-3 gathers under torch.inference_mode() are inference tensors, which "
        "it keeps for the training that follows",
        "evaluate under torch.no_grad()",
    ),
    _REDUCED_TWICE,
    _REDUCED_TWICE._replace(error="^AssertionError: $", place=r"assert len\(set\(p\.ds_id"),
    Cause(
        r"^KeyError: \d+$",
        r"stage_1_and_2\.py \w+ [^\n]*param_to_partition_ids[^\n]*\Z",
        "a trained parameter of no elements ends its group, and so lies in no rank's partition",
        "upgrade deepspeed to 0.19.6",
        needs_stage_3=False,
    ),
    Cause(
        r"does not require grad and does not have a grad_fn|loss must be a scalar tensor",
        r"/runtime/engine\.py backward ",
        "the loss is no scalar that depends on a trained parameter; reentrant gradient "
        "checkpointing cuts that link where its input needs no gradient, as with a frozen "
        "embedding",
        "have the checkpointed input require a gradient, as model.enable_input_require_grads() "
        "does",
        needs_stage_3=False,
    ),
    Cause(
        r"^(AttributeError|TypeError): .*NoneType",
        r"(?m)^(?!\S*/deepspeed/runtime/).*\.grad\b.*\Z",
        "ZeRO takes each gradient into its own partitions, and leaves parameter.grad as None",
        "read it with deepspeed.utils.safe_get_full_grad(parameter) on every rank, between "
        "backward and step",
        needs_stage_3=False,
    ),
    Cause(
        r"must override the setup_context staticmethod",
        r"/runtime/zero/linear\.py ",
        "ZeRO-3 puts an autograd function of its own in place of torch's linear, and in this "
        "release it does not support torch.func",
        "upgrade deepspeed to 0.19.1",
    ),
    Cause(
        r"Can't (pickle|get) local object '(DeepSpeed|Init\.)|cannot pickle '\S*ProcessGroup",
        "",
        "the whole module is pickled, with the hooks and the process group that DeepSpeed gave it",
        "save its weights instead, with engine.save_16bit_model or engine.save_checkpoint on "
        "every rank",
        needs_stage_3=False,
    ),
    Cause(
        r"'dict' object has no attribute '_in_forward'",
        r"_dynamo/eval_frame\.py __call__ ",
        "ZeRO-3 replaces each module's table of parameters, which fails on the wrapper that "
        "torch.compile puts around a model",
        "call model.compile(), which makes no wrapper, in place of torch.compile(model)",
    ),
    Cause(
        r"None is covering the entire storage|Some tensors share memory",
        r"/safetensors/",
        "stages 1 and 2 keep the parameters in one flat buffer, and safetensors refuses tensors "
        "that share memory",
        "save copies: {name: each.clone() for name, each in model.state_dict().items()}",
        needs_stage_3=False,
    ),
]

_MISUSE = [
    Cause(
        r"^IndexError: (pop from empty list|list index out of range)",
        r"(?s)accelerator\.py (save|load)_state [^\n]*hook\(",
        "DeepSpeed saves and loads each model itself, so accelerate gives this hook no weights, "
        "and on loading no models",
        "have the hook pass over an empty list",
        needs_stage_3=False,
    ),
    Cause(
        r"^AttributeError: 'NoneType' object has no attribute",
        r"(?s)accelerator\.py load_state [^\n]*hook\(",
        "DeepSpeed loads each model itself, so accelerate gives this hook no models, and it goes "
        "on without one",
        "have the hook return where its list of models is empty",
        needs_stage_3=False,
    ),
    Cause(
        r"^(Value|Type|Assertion|NotImplemented)Error: .*\bDeepSpeedEngine\b(?!\.)",
        "",
        "this code asks for the model's class, and gets the DeepSpeed engine around the model",
        f"give it accelerator.unwrap_model(model), or engine.module; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"^AttributeError: 'DeepSpeedEngine' object has no attribute",
        r"(?m)^(?!\S*/deepspeed/).*\n\S*/runtime/engine\.py __getattr__ [^\n]*\Z",
        "the engine passes on only what its module's dir() lists, and not what a wrapper such as "
        "PeftModel passes on in its turn",
        "read it from engine.module, or build the engine around the plain model",
        needs_stage_3=False,
    ),
    Cause(
        r"^KeyError: (tensor\(|Parameter containing)",
        r"""\[["']params["']\]|param_groups""",
        "under ZeRO the optimizer's groups hold flat partitions, and not the model's parameters",
        "look the parameters up before the engine is built, or do without the code that needs them",
        needs_stage_3=False,
    ),
    Cause(
        r"^(Key|Index|Assertion|Value|Runtime)Error",
        r"(?s)/runtime/(zero/stage\w+|bf16_optimizer|fp16/\w+)\.py step .*/optim/optimizer\.py "
        r"wrapper .*\n(?!\S*/(torch|deepspeed)/)[^\n]*"
        r"(state\[\w+\]\[|\.(ndim|dim\(\)|shape|size\(|T\b|mT\b))[^\n]*\Z",
        "DeepSpeed gives the optimizer flat partitions in place of the parameters, so this one, "
        "like Muon or GaLore, finds neither a matrix nor the state that it noted for each",
        "use an optimizer that works element by element, such as AdamW, or train without DeepSpeed",
        needs_stage_3=False,
    ),
    Cause(
        r"^AttributeError: 'dict' object has no attribute",
        r"\.config\.\w[^\n]*\Z",
        "the model is wrapped in a DeepSpeed engine, whose config is DeepSpeed's own dictionary",
        f"read engine.module.config; {OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"^AttributeError: '(?!NoneType|DeepSpeed)\w+' object has no attribute '(zero_\w+"
        r"|_zero3_\w+|save_16bit_model|(save|load)_checkpoint|backward|step|optimizer|global_steps"
        r"|\w*gradient_accumulation_\w+|get_global_grad_norm|(off|re)load_states)'",
        r"(?s)/torch/nn/modules/module\.py __getattr__ [^\n]*\Z",
        "a bare model is used where its DeepSpeed engine is needed",
        "pass what deepspeed.initialize or prepare() returned, which is Trainer's model_wrapped; "
        f"{OR_A_LIBRARY}",
        needs_stage_3=False,
    ),
    Cause(
        r"no attribute '(ipg_index|ipg_buffer)'|^TypeError: 'NoneType' object is not subscr",
        r"(?s)\A(?!.*/runtime/engine\.py backward ).*/_tensor\.py backward .*/runtime/zero/",
        "loss.backward() passes by the engine, which has then not set up its gradient buffers",
        "call engine.backward(loss), or accelerator.backward(loss)",
        needs_stage_3=False,
    ),
    Cause(
        r"start \(0\) \+ length \(\d+\) exceeds dimension size",
        r"stage_1_and_2\.py reduce_ipg_grads ",
        "a gradient is larger than reduce_bucket_size, which DeepSpeed misses where "
        "communication_data_type is not the gradient's own dtype",
        "remove communication_data_type, or raise reduce_bucket_size above the largest parameter",
        needs_stage_3=False,
    ),
    Cause(
        _TWO_DTYPES,
        "",
        "accelerate runs a prepared model under autocast, but under DeepSpeed the weights are cast "
        "to 16 bits instead, so an fp32 input no longer fits",
        "cast each floating-point input to the dtype of the model's weights, or make the call "
        "inside torch.autocast(accelerator.device.type, dtype=that_dtype)",
        needs_stage_3=False,
        trait=IN_PREPARED,
    ),
    Cause(
        _TWO_DTYPES,
        r"(?s)/deepspeed/runtime/engine\.py forward .*/torch/nn/modules/(linear|conv)\.py ",
        "the engine keeps every parameter in its 16-bit dtype, also one that was cast to fp32, and "
        "this layer was given an fp32 input",
        "cast the input to the weight's dtype; or, to compute in fp32, cast the weight and the "
        "input inside that layer's forward",
        needs_stage_3=False,
    ),
    Cause(
        r"Detected mismatch between collectives",
        "",
        "one rank left the steps that the others are in, as by a branch, a break or an exception "
        "that the script caught",
        "have every rank make the same calls; look in each rank's output, with -v, for an earlier "
        "error",
        needs_stage_3=False,
    ),
]

CAUSES = [*_LIFE, *_MISUSE]
