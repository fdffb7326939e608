"""verl's settings, with its defaults and meanings, under our keys."""

import logging
from typing import Any

from shardwise.cli.from_verl import megatron
from shardwise.cli.from_verl.arguments import Arguments
from shardwise.cli.from_verl.keys import ACTOR, ALL, DTYPES, KL_ESTIMATORS, MODEL, ROLLOUT
from shardwise.cli.from_verl.multi_turn import translate_multi_turn
from shardwise.cli.from_verl.signals import translate_signals
from shardwise.cli.from_verl.unread import account_for_the_rest
from shardwise.errors import InputError, listed
from shardwise.rl.rewards import verl as verl_reward

_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
_ENGINE_ARGS = ("enforce_eager", "enable_chunked_prefill", "enable_prefix_caching", "max_num_batched_tokens")
_ENGINE_ARGS += ("max_model_len", "scheduling_policy", "quantization", "cudagraph_capture_sizes")  # type: ignore[assignment]
_KEEP_ALL = 1_000_000
_VERL_BUCKET_MEGABYTES = 2048

Values = dict[str, Any]

log = logging.getLogger(__name__)


def translate(given: Arguments) -> Values:
    """By dotted key. What has no effect is logged, and what would change the result is refused."""
    values = _data(given)
    values |= _algorithm(given, values["rollout.prompts"], values["rollout.n"])
    values |= _reward(given, values["rollout.max_new_tokens"])
    values |= translate_signals(given, values["algorithm.advantage"])
    values |= translate_multi_turn(given, values["rollout.max_new_tokens"])
    values |= _optimizer(given) | _model(given) | _run(given, validates=bool(values["data.val"]))
    values |= _layout(given, values["data.max_prompt_tokens"] + values["rollout.max_new_tokens"])
    on_megatron = megatron.is_wanted(given)
    if on_megatron:
        values |= megatron.translate_megatron(given)
    account_for_the_rest(given, on_megatron=on_megatron)
    return {key: value for key, value in values.items() if value is not None}


def _data(given: Arguments) -> Values:
    truncation = given.choice(
        "data.truncation",
        "error",
        {"error": "refuse"} | {side: f"truncate_{side}" for side in ("left", "middle", "right")},
    )
    if not (train := given.get("data.train_files")):
        raise InputError("data.train_files must be set")
    samples = given.get(f"{ROLLOUT}.val_kwargs.do_sample", default=False)
    temperature = given.get(f"{ROLLOUT}.val_kwargs.temperature", default=0.0)

    def top_k(key: str) -> int | None:
        count: int = given.get(key, default=-1)
        return count if count > 0 else None

    columns = {"prompt": "prompt_key", "image": "image_key", "source": "reward_fn_key"}
    return {
        "data.train": train,
        "data.val": given.get("data.val_files"),
        **{f"data.{ours}_column": given.get(f"data.{theirs}", kind=str) for ours, theirs in columns.items()},
        "data.answer_column": "reward_model.ground_truth",
        "data.template_options": given.under("data.apply_chat_template_kwargs") or None,
        "data.max_prompt_tokens": given.get("data.max_prompt_length", f"{ROLLOUT}.prompt_length", default=512),
        "data.overlong": "drop" if given.get("data.filter_overlong_prompts", default=False) else truncation,
        "data.shuffle": given.get("data.shuffle", default=True),
        "data.drop_last": True,
        "rollout.prompts": given.get("data.train_batch_size", default=1024),
        "rollout.n": given.get(f"{ROLLOUT}.n", default=1),
        "rollout.max_new_tokens": given.get(f"{ROLLOUT}.response_length", "data.max_response_length", default=512),
        "rollout.temperature": given.get(f"{ROLLOUT}.temperature", default=1.0),
        "rollout.top_p": given.get(f"{ROLLOUT}.top_p", kind=float),
        "rollout.top_k": top_k(f"{ROLLOUT}.top_k"),
        "val.n": given.get(f"{ROLLOUT}.val_kwargs.n", default=1),
        "val.temperature": temperature if samples else 0.0,
        "val.top_p": given.get(f"{ROLLOUT}.val_kwargs.top_p", default=1.0),
        "val.top_k": top_k(f"{ROLLOUT}.val_kwargs.top_k"),
    }


def _algorithm(given: Arguments, prompts: int, n: int) -> Values:
    grpo = "grpo" if given.get("algorithm.norm_adv_by_std_in_grpo", default=True) else "dr_grpo"
    estimators = {"gae": "gae"} | dict.fromkeys(("grpo", "grpo_vectorized"), grpo if n > 1 else "reinforce")
    estimators |= dict.fromkeys(("rloo", "rloo_vectorized"), "rloo")
    estimators |= {f"reinforce_plus_plus{kind}": f"reinforce++{kind}" for kind in ("", "_baseline")}
    mini = given.get(f"{ACTOR}.ppo_mini_batch_size", default=256)
    if mini < 1 or prompts % mini:
        raise InputError(f"{ACTOR}.ppo_mini_batch_size={mini} must divide data.train_batch_size={prompts}")

    def clip(side: str) -> Any:
        key, both = f"{ACTOR}.clip_ratio_{side}", given.get(f"{ACTOR}.clip_ratio", default=0.2)
        if key not in given.values and both != 0.2:
            log.info("no effect on %s, which has a default of its own in verl too: %s.clip_ratio", key, ACTOR)
        return given.get(key, default=both if key in given.values else 0.2)

    plus = {f"{name}+": ours if ours == "k2" else f"{ours}+" for name, ours in KL_ESTIMATORS.items() if ours != "abs"}
    kl_coef, correction = given.get(f"{ACTOR}.kl_loss_coef", default=0.001), "algorithm.rollout_correction.rollout_is"
    *floor, cap = given.get(f"{correction}_threshold", default="2.0").split("_")
    filters, metric = (
        given.get("algorithm.filter_groups.enable", default=False),
        given.get("algorithm.filter_groups.metric", default="reward"),
    )
    rounds, drawn = (
        given.get("algorithm.filter_groups.max_num_gen_batches", default=0),
        given.get("data.gen_batch_size", kind=int),
    )
    if filters and rounds <= 0:
        log.info("algorithm.filter_groups.max_num_gen_batches sets no limit, so 100 rounds is taken for one")
    if not filters and drawn not in (None, prompts):
        raise InputError("data.gen_batch_size differs from data.train_batch_size, but algorithm.filter_groups is off")
    return {
        "algorithm.advantage": given.choice(
            "algorithm.adv_estimator", "gae", estimators, function_key="algorithm.advantage"
        ),
        "algorithm.loss": given.choice(
            f"{ACTOR}.policy_loss.loss_mode",
            "vanilla",
            {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"},
            function_key="algorithm.loss",
        ),
        "algorithm.aggregation": given.choice(
            f"{ACTOR}.loss_agg_mode", "token-mean", dict(zip(_AGGREGATIONS, _AGGREGATIONS, strict=True))
        ),
        "algorithm.clip_low": clip("low"),
        "algorithm.clip_high": clip("high"),
        "algorithm.dual_clip": given.get(f"{ACTOR}.clip_ratio_c", default=3.0),
        "algorithm.kl_coef": kl_coef if given.get(f"{ACTOR}.use_kl_loss", default=False) else 0.0,
        "algorithm.kl": given.choice(f"{ACTOR}.kl_loss_type", "low_var_kl", KL_ESTIMATORS | plus),
        "algorithm.entropy_coef": given.get(f"{ACTOR}.entropy_coeff", default=0.0),
        "algorithm.mini_batches": prompts // mini,
        "algorithm.epochs": given.get(f"{ACTOR}.ppo_epochs", default=1),
        "algorithm.importance": given.choice(correction, None, {None: None, "token": "token", "sequence": "sequence"}),
        "algorithm.importance_cap": cap,
        "algorithm.importance_floor": floor[0] if floor else None,
        "algorithm.filter_by": {"seq_final_reward": "reward", "seq_reward": "reward"}.get(metric, metric)
        if filters
        else None,
        "algorithm.filter_rounds": (rounds if rounds > 0 else 100) if filters else None,
        "algorithm.filter_prompts": drawn if filters else None,
    }


def _reward(given: Arguments, longest: int) -> Values:
    functions = "reward.custom_reward_function", "custom_reward_function"
    path = given.get(*(f"{each}.path" for each in functions), kind=str)
    name = given.get(*(f"{each}.name" for each in functions), default="compute_score")
    manager = given.get("reward.reward_manager.name", "reward_model.reward_manager", default="naive")
    if manager not in ("naive", "dapo", "batch", "prime"):
        raise InputError(f"the reward manager {manager} is refused; shardwise has naive, dapo, batch and prime")
    homes = (
        "reward.reward_kwargs.overlong_buffer_cfg",
        "reward_model.reward_kwargs.overlong_buffer_cfg",
        "reward_model.overlong_buffer",
        "reward.overlong_buffer",
    )

    def overlong(leaf: str, default: Any) -> Any:
        return given.get(*(f"{home}.{leaf}" for home in homes), default=default)

    shapes, buffer, penalty = overlong("enable", False), overlong("len", 0), overlong("penalty_factor", 0.0)
    if (
        given.get("reward.reward_kwargs.max_resp_len", "reward_model.reward_kwargs.max_resp_len", default=longest)
        != longest
        and shapes
    ):
        raise InputError("reward_kwargs.max_resp_len must equal data.max_response_length")
    if shapes and manager != "dapo":
        log.info("no effect, as in verl, because the reward manager is not dapo: the overlong buffer")
    return {
        "reward": f"{path}:{name}" if path else verl_reward.NAME,
        "scoring.kwargs": given.under(*(f"{each}.reward_kwargs" for each in functions)) or None,
        "scoring.workers": given.get("reward.num_workers", kind=int),
        **(
            {"algorithm.overlong_buffer": buffer, "algorithm.overlong_penalty": penalty}
            if shapes and manager == "dapo"
            else {}
        ),
    }


def _optimizer(given: Arguments) -> Values:
    optim, schedules = f"{ACTOR}.optim", {"constant": "constant", "cosine": "cosine"}
    steps, fraction = (
        given.get(f"{optim}.lr_warmup_steps", default=-1),
        given.get(f"{optim}.lr_warmup_steps_ratio", default=0.0),
    )
    schedule = given.choice(f"{optim}.lr_scheduler_type", "constant", schedules)
    schedule = given.choice(f"{optim}.warmup_style", schedule, schedules)  # its older name
    schedule = given.choice(f"{optim}.lr_decay_style", schedule, schedules | {"linear": "linear"})  # Megatron's
    peak, final = given.get(f"{optim}.lr", default=1e-6), given.get(f"{optim}.min_lr", default=0.0)
    return {
        "optim.lr": peak,
        "optim.weight_decay": given.get(f"{optim}.weight_decay", default=0.01),
        "optim.betas": given.get(f"{optim}.betas"),
        "optim.max_grad_norm": given.get(f"{optim}.clip_grad", f"{ACTOR}.grad_clip", default=1.0),
        "optim.schedule": schedule,
        "optim.final_lr_fraction": given.get(f"{optim}.min_lr_ratio", default=final / peak if peak else 0.0),
        **({"optim.warmup_steps": steps} if steps > 0 else {"optim.warmup_fraction": fraction}),
    }


def _model(given: Arguments) -> Values:
    if not (path := given.get(f"{MODEL}.path", kind=str)):
        raise InputError(f"{MODEL}.path must be set")
    rank, alpha = given.get(f"{MODEL}.lora_rank", default=0), given.get(f"{MODEL}.lora_alpha", default=16.0)
    targets = given.get(f"{MODEL}.target_modules")
    dtypes = {given.choice(key, None, DTYPES) for key in (f"{ROLLOUT}.dtype", f"{ACTOR}.fsdp_config.dtype")} - {"auto"}
    if len(dtypes) > 1:
        raise InputError(f"{ROLLOUT}.dtype and {ACTOR}.fsdp_config.dtype must be the same")
    return {
        "model.path": path,
        "model.dtype": min(dtypes, default="auto"),
        "model.context": given.get(f"{MODEL}.override_config.max_position_embeddings", kind=int),
        "model.image_options": given.under("data.mm_processor_kwargs") or None,
        **(
            {"lora.rank": rank, "lora.alpha": alpha, "lora.targets": None if targets == "all-linear" else targets}
            if rank
            else {}
        ),
    }


def _run(given: Arguments, *, validates: bool) -> Values:
    project, name = (
        given.get("trainer.project_name", default="verl_examples"),
        given.get("trainer.experiment_name", default="gsm8k"),
    )
    steps, epochs = given.get("trainer.total_training_steps", kind=int), given.get("trainer.total_epochs", default=30)
    loggers = given.get("trainer.logger", default=[])
    loggers = loggers if isinstance(loggers, list) else [loggers]
    if "trainer.logger" not in given.values:
        log.info("verl logs to Weights & Biases by default; here it does only if trainer.logger names wandb")
    if others := [each for each in loggers if each not in ("console", "file", "tensorboard", "wandb")]:
        log.info("no effect, as there is no such tracker here: trainer.logger's %s", listed(others))
    given.choice("trainer.resume_mode", "auto", {"auto": None, "disable": None})  # the command checks `disable`
    if given.get("trainer.val_only", default=False) and not validates:  # the command then only evaluates
        raise InputError("trainer.val_only needs data.val_files")
    tests = given.get("trainer.test_freq", default=-1)
    repeatable = [given.get(f"{part}.full_determinism", default=False) for part in (ROLLOUT, f"{ACTOR}.fsdp_config")]
    return {
        "run.dir": given.get("trainer.default_local_dir", default=f"checkpoints/{project}/{name}"),
        **({"run.steps": steps} if steps else {"run.epochs": epochs}),
        "run.seed": given.get("data.seed", kind=int),
        "run.deterministic": True if any(repeatable) else None,
        "run.trackers": [each for each in loggers if each in ("tensorboard", "wandb")],
        "run.project": project,
        "run.name": name,
        "val.every": tests if tests > 0 and validates else None,
        "val.at_start": given.get("trainer.val_before_train", default=True),
        "checkpoint.every": max(0, given.get("trainer.save_freq", default=-1)),
        "checkpoint.keep": given.get("trainer.max_actor_ckpt_to_keep", default=_KEEP_ALL),
        "checkpoint.keep_best": False,
        "checkpoint.background": given.get(f"{ACTOR}.checkpoint.async_save", default=False),
    }


def _layout(given: Arguments, longest: int) -> Values:
    nodes = given.get("trainer.nnodes", default=1)
    ranks, tp = (
        nodes * given.get("trainer.n_gpus_per_node", default=8),
        given.get(f"{ROLLOUT}.tensor_model_parallel_size", default=2),
    )
    engine = given.choice(
        f"{ROLLOUT}.name", "vllm", {"vllm": "vllm", "sglang": "vllm", "trtllm": "vllm", "hf": "builtin"}
    )
    if given.values.get(f"{ROLLOUT}.name") in ("sglang", "trtllm"):
        log.info("no effect, because vLLM is the engine: %s.name", ROLLOUT)
    tp, shards = tp if engine == "vllm" else 1, given.get(f"{ACTOR}.fsdp_config.fsdp_size", default=-1)
    if min(ranks, tp) < 1 or ranks % tp:
        raise InputError(
            f"{ROLLOUT}.tensor_model_parallel_size={tp} must divide the {ranks} ranks of trainer.n_gpus_per_node"
        )
    samples = given.get(
        f"{ACTOR}.ppo_micro_batch_size_per_gpu",
        default=given.get(f"{ACTOR}.ppo_micro_batch_size", default=0) // ranks,
    )
    tokens = given.get(f"{ACTOR}.ppo_max_token_len_per_gpu", default=16384)
    tokens = tokens if given.get(f"{ACTOR}.use_dynamic_bsz", default=False) or not samples else samples * longest
    arguments = {name: given.get(f"{ROLLOUT}.{name}") for name in _ENGINE_ARGS}
    if arguments["quantization"] == "fp8":  # in verl that is blocks of 128 by 128, and in vLLM one scale a tensor
        arguments["quantization"] = "fp8_per_block"
    arguments["gpu_memory_utilization"] = given.get(f"{ROLLOUT}.gpu_memory_utilization", default=0.5)
    arguments = {name: value for name, value in arguments.items() if value is not None} | given.under(
        f"{ROLLOUT}.engine_kwargs.vllm"
    )
    offloads = "host" if given.get(f"{ACTOR}.fsdp_config.offload_policy", default=False) else None
    hybrid = f"{ACTOR}.optim.override_optimizer_config"  # Megatron's optimizer that rests on the host
    is_hybrid = given.get(f"{hybrid}.optimizer_cpu_offload", default=False)
    fraction = given.get(f"{hybrid}.optimizer_offload_fraction", f"{hybrid}.offload_fraction", kind=float)
    reference = [
        given.get(f"{ALL}.ref.fsdp_config.{name}", default=False) for name in ("param_offload", "offload_policy")
    ]
    bucket = given.get(f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", kind=int)
    if not bucket and engine == "vllm" and "quantization" in arguments:  # only whole layers can be quantised
        bucket = _VERL_BUCKET_MEGABYTES
    return {
        "trainer.ranks": ranks,
        "trainer.replicas": ranks // shards if 0 < shards < ranks else 1,
        "trainer.micro_batch_tokens": max(tokens, longest),
        "trainer.gradient_checkpointing": given.get(f"{MODEL}.enable_gradient_checkpointing", default=True),
        "trainer.offload.params": offloads,
        "trainer.offload.optimizer": "host" if is_hybrid else offloads,
        "trainer.offload.optimizer_fraction": fraction if is_hybrid else None,
        "trainer.replay_routing": _replays_routing(given) or None,
        "trainer.offload.reference": "host" if any(reference) else None,
        "trainer.offload.activations": "host"
        if given.get(f"{MODEL}.enable_activation_offload", default=False)
        else None,
        "generator.engine": engine,
        "generator.replicas": ranks // tp,
        "generator.tp": tp,
        "generator.batch": given.get(f"{ROLLOUT}.max_num_seqs", kind=int),
        "generator.engine_args": arguments if engine == "vllm" else None,
        "sync.budget": f"{bucket}MiB" if bucket else None,
        "launch.colocate": True,
        "launch.timeout": max(3600, given.get(f"{ALL}.nccl_timeout", default=600)),
        **({"launch.backend": "ray", "launch.address": "auto", "launch.nodes": nodes} if nodes > 1 else {}),
    }


def _replays_routing(given: Arguments) -> bool:
    """verl has one switch to record the generator's routing, and another to use it."""
    records = given.get(f"{ROLLOUT}.enable_rollout_routing_replay", default=False)
    switches = f"{ACTOR}.megatron.router_replay.mode", f"{ACTOR}.router_replay.mode"
    return bool(records and given.get(*switches, default="disabled") == "R3")
