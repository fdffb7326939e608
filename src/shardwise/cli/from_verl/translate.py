"""verl's settings, with its defaults and meanings, under our keys."""

import logging
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from shardwise.cli.from_verl.arguments import Arguments
from shardwise.cli.from_verl.keys import NO_EFFECT, ONLY
from shardwise.cli.from_verl.multi_turn import translate_multi_turn
from shardwise.errors import InputError, listed
from shardwise.rl.rewards import verl as verl_reward

_ALL = "actor_rollout_ref"
_ACTOR, _MODEL, _ROLLOUT = (f"{_ALL}.{part}" for part in ("actor", "model", "rollout"))
_AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm")
_KL = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
_DTYPES = {"bfloat16": "bfloat16", "bf16": "bfloat16", "float32": "float32", "fp32": "float32", None: "auto"}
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
    values |= translate_multi_turn(given, values["rollout.max_new_tokens"])
    values |= _optimizer(given) | _model(given) | _run(given, validates=bool(values["data.val"]))
    values |= _layout(given, values["data.max_prompt_tokens"] + values["rollout.max_new_tokens"])
    _account_for_the_rest(given)
    return {key: value for key, value in values.items() if value is not None}


def _data(given: Arguments) -> Values:
    truncation = given.choice(
        "data.truncation",
        "error",
        {"error": "refuse"} | {side: f"truncate_{side}" for side in ("left", "middle", "right")},
    )
    if not (train := given.get("data.train_files")):
        raise InputError("data.train_files must be set")
    samples = given.get(f"{_ROLLOUT}.val_kwargs.do_sample", default=False)
    temperature, top_k = (
        given.get(f"{_ROLLOUT}.val_kwargs.temperature", default=0.0),
        given.get(f"{_ROLLOUT}.val_kwargs.top_k", default=-1),
    )
    columns = {"prompt": "prompt_key", "image": "image_key", "source": "reward_fn_key"}
    return {
        "data.train": train,
        "data.val": given.get("data.val_files"),
        **{f"data.{ours}_column": given.get(f"data.{theirs}", kind=str) for ours, theirs in columns.items()},
        "data.answer_column": "reward_model.ground_truth",
        "data.template_options": given.under("data.apply_chat_template_kwargs") or None,
        "data.max_prompt_tokens": given.get("data.max_prompt_length", f"{_ROLLOUT}.prompt_length", default=512),
        "data.overlong": "drop" if given.get("data.filter_overlong_prompts", default=False) else truncation,
        "data.shuffle": given.get("data.shuffle", default=True),
        "data.drop_last": True,
        "rollout.prompts": given.get("data.train_batch_size", default=1024),
        "rollout.n": given.get(f"{_ROLLOUT}.n", default=1),
        "rollout.max_new_tokens": given.get(f"{_ROLLOUT}.response_length", "data.max_response_length", default=512),
        "rollout.temperature": given.get(f"{_ROLLOUT}.temperature", default=1.0),
        "val.n": given.get(f"{_ROLLOUT}.val_kwargs.n", default=1),
        "val.temperature": temperature if samples else 0.0,
        "val.top_p": given.get(f"{_ROLLOUT}.val_kwargs.top_p", default=1.0),
        "val.top_k": top_k if top_k > 0 else None,
    }


def _algorithm(given: Arguments, prompts: int, n: int) -> Values:
    if given.get("algorithm.adv_estimator", default="gae") == "gae":
        raise InputError("algorithm.adv_estimator=gae, verl's default, needs a critic, and is refused; try grpo")
    grpo = "grpo" if given.get("algorithm.norm_adv_by_std_in_grpo", default=True) else "dr_grpo"
    estimators = dict.fromkeys(("grpo", "grpo_vectorized"), grpo if n > 1 else "reinforce")
    estimators |= dict.fromkeys(("rloo", "rloo_vectorized"), "rloo")
    estimators |= {f"reinforce_plus_plus{kind}": f"reinforce++{kind}" for kind in ("", "_baseline")}
    mini = given.get(f"{_ACTOR}.ppo_mini_batch_size", default=256)
    if mini < 1 or prompts % mini:
        raise InputError(f"{_ACTOR}.ppo_mini_batch_size={mini} must divide data.train_batch_size={prompts}")

    def clip(side: str) -> Any:
        key, both = f"{_ACTOR}.clip_ratio_{side}", given.get(f"{_ACTOR}.clip_ratio", default=0.2)
        if key not in given.values and both != 0.2:
            log.info("no effect on %s, which has a default of its own in verl too: %s.clip_ratio", key, _ACTOR)
        return given.get(key, default=both if key in given.values else 0.2)

    plus = {f"{name}+": ours if ours == "k2" else f"{ours}+" for name, ours in _KL.items() if ours != "abs"}
    kl_coef, correction = given.get(f"{_ACTOR}.kl_loss_coef", default=0.001), "algorithm.rollout_correction.rollout_is"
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
        "algorithm.advantage": given.choice("algorithm.adv_estimator", "gae", estimators),
        "algorithm.loss": given.choice(
            f"{_ACTOR}.policy_loss.loss_mode", "vanilla", {"vanilla": "ppo", "gspo": "gspo", "cispo": "cispo"}
        ),
        "algorithm.aggregation": given.choice(
            f"{_ACTOR}.loss_agg_mode", "token-mean", dict(zip(_AGGREGATIONS, _AGGREGATIONS, strict=True))
        ),
        "algorithm.clip_low": clip("low"),
        "algorithm.clip_high": clip("high"),
        "algorithm.dual_clip": given.get(f"{_ACTOR}.clip_ratio_c", default=3.0),
        "algorithm.kl_coef": kl_coef if given.get(f"{_ACTOR}.use_kl_loss", default=False) else 0.0,
        "algorithm.kl": given.choice(f"{_ACTOR}.kl_loss_type", "low_var_kl", _KL | plus),
        "algorithm.entropy_coef": given.get(f"{_ACTOR}.entropy_coeff", default=0.0),
        "algorithm.mini_batches": prompts // mini,
        "algorithm.epochs": given.get(f"{_ACTOR}.ppo_epochs", default=1),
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
    optim, schedules = f"{_ACTOR}.optim", {"constant": "constant", "cosine": "cosine"}
    steps, fraction = (
        given.get(f"{optim}.lr_warmup_steps", default=-1),
        given.get(f"{optim}.lr_warmup_steps_ratio", default=0.0),
    )
    schedule = given.choice(f"{optim}.lr_scheduler_type", "constant", schedules)
    return {
        "optim.lr": given.get(f"{optim}.lr", default=1e-6),
        "optim.weight_decay": given.get(f"{optim}.weight_decay", default=0.01),
        "optim.betas": given.get(f"{optim}.betas"),
        "optim.max_grad_norm": given.get(f"{optim}.clip_grad", f"{_ACTOR}.grad_clip", default=1.0),
        "optim.schedule": given.choice(f"{optim}.warmup_style", schedule, schedules),
        "optim.final_lr_fraction": given.get(f"{optim}.min_lr_ratio", default=0.0),
        **({"optim.warmup_steps": steps} if steps > 0 else {"optim.warmup_fraction": fraction}),
    }


def _model(given: Arguments) -> Values:
    if not (path := given.get(f"{_MODEL}.path", kind=str)):
        raise InputError(f"{_MODEL}.path must be set")
    rank, alpha = given.get(f"{_MODEL}.lora_rank", default=0), given.get(f"{_MODEL}.lora_alpha", default=16.0)
    targets = given.get(f"{_MODEL}.target_modules")
    dtypes = {given.choice(key, None, _DTYPES) for key in (f"{_ROLLOUT}.dtype", f"{_ACTOR}.fsdp_config.dtype")} - {
        "auto"
    }
    if len(dtypes) > 1:
        raise InputError(f"{_ROLLOUT}.dtype and {_ACTOR}.fsdp_config.dtype must be the same")
    return {
        "model.path": path,
        "model.dtype": min(dtypes, default="auto"),
        "model.context": given.get(f"{_MODEL}.override_config.max_position_embeddings", kind=int),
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
    tests = given.get("trainer.test_freq", default=-1)
    repeatable = [given.get(f"{part}.full_determinism", default=False) for part in (_ROLLOUT, f"{_ACTOR}.fsdp_config")]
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
        "checkpoint.background": given.get(f"{_ACTOR}.checkpoint.async_save", default=False),
    }


def _layout(given: Arguments, longest: int) -> Values:
    nodes = given.get("trainer.nnodes", default=1)
    ranks, tp = (
        nodes * given.get("trainer.n_gpus_per_node", default=8),
        given.get(f"{_ROLLOUT}.tensor_model_parallel_size", default=2),
    )
    engine = given.choice(
        f"{_ROLLOUT}.name", "vllm", {"vllm": "vllm", "sglang": "vllm", "trtllm": "vllm", "hf": "builtin"}
    )
    if given.values.get(f"{_ROLLOUT}.name") in ("sglang", "trtllm"):
        log.info("no effect, because vLLM is the engine: %s.name", _ROLLOUT)
    tp, shards = tp if engine == "vllm" else 1, given.get(f"{_ACTOR}.fsdp_config.fsdp_size", default=-1)
    if min(ranks, tp) < 1 or ranks % tp:
        raise InputError(
            f"{_ROLLOUT}.tensor_model_parallel_size={tp} must divide the {ranks} ranks of trainer.n_gpus_per_node"
        )
    samples = given.get(
        f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
        default=given.get(f"{_ACTOR}.ppo_micro_batch_size", default=0) // ranks,
    )
    tokens = given.get(f"{_ACTOR}.ppo_max_token_len_per_gpu", default=16384)
    tokens = tokens if given.get(f"{_ACTOR}.use_dynamic_bsz", default=False) or not samples else samples * longest
    arguments = {name: given.get(f"{_ROLLOUT}.{name}") for name in _ENGINE_ARGS}
    if arguments["quantization"] == "fp8":  # in verl that is blocks of 128 by 128, and in vLLM one scale a tensor
        arguments["quantization"] = "fp8_per_block"
    arguments["gpu_memory_utilization"] = given.get(f"{_ROLLOUT}.gpu_memory_utilization", default=0.5)
    arguments = {name: value for name, value in arguments.items() if value is not None} | given.under(
        f"{_ROLLOUT}.engine_kwargs.vllm"
    )
    offloads = "host" if given.get(f"{_ACTOR}.fsdp_config.offload_policy", default=False) else None
    reference = [
        given.get(f"{_ALL}.ref.fsdp_config.{name}", default=False) for name in ("param_offload", "offload_policy")
    ]
    bucket = given.get(f"{_ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes", kind=int)
    if not bucket and engine == "vllm" and "quantization" in arguments:  # only whole layers can be quantised
        bucket = _VERL_BUCKET_MEGABYTES
    return {
        "trainer.ranks": ranks,
        "trainer.replicas": ranks // shards if 0 < shards < ranks else 1,
        "trainer.micro_batch_tokens": max(tokens, longest),
        "trainer.gradient_checkpointing": given.get(f"{_MODEL}.enable_gradient_checkpointing", default=True),
        "trainer.offload.params": offloads,
        "trainer.offload.optimizer": offloads,
        "trainer.offload.reference": "host" if any(reference) else None,
        "trainer.offload.activations": "host"
        if given.get(f"{_MODEL}.enable_activation_offload", default=False)
        else None,
        "generator.engine": engine,
        "generator.replicas": ranks // tp,
        "generator.tp": tp,
        "generator.batch": given.get(f"{_ROLLOUT}.max_num_seqs", kind=int),
        "generator.engine_args": arguments if engine == "vllm" else None,
        "sync.budget": f"{bucket}MiB" if bucket else None,
        "launch.colocate": True,
        "launch.timeout": max(3600, given.get(f"{_ALL}.nccl_timeout", default=600)),
        **({"launch.backend": "ray", "launch.address": "auto", "launch.nodes": nodes} if nodes > 1 else {}),
    }


def _account_for_the_rest(given: Arguments) -> None:
    def matches(key: str, pattern: str) -> bool:
        return fnmatchcase(key, pattern.replace("~", _ALL))

    idle: dict[str, list[str]] = {}
    for key in [key for key in given.values if key not in given.known]:
        value = given.values[key]
        if rule := next((rule for pattern, rule in ONLY.items() if matches(key, pattern)), None):
            if value not in rule[0]:
                raise InputError(f"{key}={value} is refused: {rule[1]}")
            idle.setdefault("it is so anyway", []).append(key)
        elif reason := next(
            (why for why, each in NO_EFFECT.items() if any(matches(key, p) for p in each.split())), None
        ):
            idle.setdefault(reason, []).append(key)
        else:
            nearest = get_close_matches(key, given.known, 1, 0.85)
            raise InputError(
                f"{key} is refused: shardwise does not know it" + (f"; did you mean {nearest[0]}?" if nearest else "")
            )
    for reason, keys in idle.items():
        log.info("no effect, because %s: %s", reason, ", ".join(keys))
