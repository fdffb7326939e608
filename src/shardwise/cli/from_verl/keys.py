"""verl's keys that have no counterpart here. `*` stands for any text; `~` for `actor_rollout_ref`."""

NO_EFFECT = {
    "the trainer is always FSDP2, with fp32 masters and gradients": """
        ~.*strategy ~.*.fsdp_config.wrap_policy.* ~.*.fsdp_config.reshard_after_forward ~.*.fsdp_config.forward_*
        ~.*.fsdp_config.use_orig_params ~.*.fsdp_config.model_dtype ~.*.fsdp_config.mixed_precision.*
        ~.*.fsdp_config.use_no_sync_* ~.*.fsdp_config.turbo_config.* ~.ref.fsdp_config.* ~.*.megatron.* model_engine
        ~.actor.optim.optimizer_impl ~.actor.optim.total_training_steps ~.actor.optim.zero_indexed_step""",
    "trainer and generator always leave the device to each other": """
        ~.actor.fsdp_config.param_offload ~.actor.fsdp_config.optimizer_offload ~.rollout.free_cache_engine
        ~.rollout.multi_stage_wake_up ~.hybrid_engine""",
    "samples are always packed and balanced, and logits computed in chunks": """
        ~.*use_remove_padding ~.*use_fused_kernels ~.model.fused_kernel_options.* ~.*entropy_from_logits_*
        ~.*entropy_checkpointing ~.*pad_to_length* ~.actor.use_prefix_grouper trainer.balance_batch""",
    "the model runs as transformers has it, with no compilation": """
        ~.*use_torch_compile ~.model.use_liger ~.model.tiled_mlp.* ~.model.override_config.attn_implementation""",
    "a sequence is never split over ranks; the gradient is the same, but a long one needs more memory": """
        ~.*ulysses_sequence_parallel_size""",
    "every pass uses the micro-batches of training": "~.*.log_prob_* data.val_batch_size",
    "weights are pulled box by box from the trainer's shards": """
        ~.rollout.load_format ~.rollout.layered_summon ~.rollout.checkpoint_engine.* ~.model.lora.merge""",
    "log-probabilities and entropy are always recorded": "~.rollout.calculate_log_probs ~.actor.calculate_entropy",
    "generation is always by whole requests, and scored as it goes": """
        ~.rollout.mode ~.rollout.agent.num_workers ~.rollout.disable_log_stats trainer.use_v1 transfer_queue.*
        algorithm.filter_groups.max_inflight_gen_batches reward_model.launch_reward_fn_async""",
    "the tokens that were sampled are always those that are trained on": """
        ~.rollout.multi_turn.use_inference_chat_template ~.rollout.multi_turn.tokenization_sanity_check_mode""",
    "tools are those of `multi_turn`, and a row gives its `tools_kwargs` if it has any": """
        data.tool_config_path data.function_tool_path data.need_tools_kwargs""",
    "vLLM is the engine": "~.rollout.engine_kwargs.sglang.* ~.rollout.engine_kwargs.trtllm.*",
    "remote code is never run; a model that needs it is refused": "*.trust_remote_code",
    "dropout is always off": "~.model.override_config.*drop*",
    "the data is read once, by one process, with the model's own image processor": """
        data.*_workers data.return_* *.use_shm data.image_patch_size data.validation_shuffle""",
    "all randomness comes from `data.seed`": "~.*seed ~.*.full_determinism ~.actor.shuffle",
    "every sample is written to the run folder": """
        trainer.log_val_generations trainer.rollout_data_dir trainer.validation_data_dir""",
    "a checkpoint always has weights and optimizer; `shardwise export` makes a model of it": """
        ~.actor.checkpoint.* trainer.del_local_ckpt_after_load trainer.esi_redundant_time""",
    "a run resumes from its own folder": "trainer.resume_from_path",
    "there is no critic": "critic.* trainer.max_critic_ckpt_to_keep algorithm.lam",
    "there is no reward model": "reward.reward_model.* reward_model.model.* reward_model.rollout.*",
    "it belongs to an option that is off": """
        algorithm.kl_ctrl.* algorithm.kl_penalty algorithm.pf_ppo.* algorithm.rollout_correction.rollout_rs_threshold
        algorithm.rollout_correction.loss_type ~.actor.policy_loss.* ~.actor.tau_* ~.rollout.multi_turn.*
        *.overlong_buffer.log *.overlong_buffer_cfg.log""",
    "the device and the Ray cluster are found as they are": "trainer.device trainer.ray_* ray_kwargs.*",
    "verl's profiler is not here; every phase is timed in metrics.jsonl": "global_profiler.* *.profiler.*",
}

_OFF = (None, False)
ONLY = {
    "critic.enable": (_OFF, "there is no critic"),
    "trainer.critic_warmup": ((0,), "there is no critic"),
    "*reward_model.enable": (_OFF, "there is no reward model; serve it, and call it from an async reward function"),
    "algorithm.use_kl_in_reward": (_OFF, "KL goes in the loss, with actor_rollout_ref.actor.use_kl_loss=True"),
    "algorithm.gamma": ((1,), "rewards are not discounted"),
    "algorithm.use_pf_ppo": (_OFF, "samples are not drawn again by weight"),
    "algorithm.rollout_correction.rollout_rs": (_OFF, "there is no rejection sampling"),
    "algorithm.rollout_correction.rollout_is_batch_normalize": (_OFF, "importance weights are not normalised"),
    "algorithm.rollout_correction.bypass_mode": (_OFF, "old log-probabilities always come from the trainer"),
    "~.rollout.top_p": ((1,), "the trainer could not reproduce such a distribution; validation may have one"),
    "~.rollout.top_k": ((-1, 0), "the trainer could not reproduce such a distribution; validation may have one"),
    "~.rollout.do_sample": ((True,), "training needs samples"),
    "~.rollout.ignore_eos": (_OFF, "a response ends at its end token"),
    "~.rollout.logprobs_mode": (("processed_logprobs",), "the log-probabilities must be those that were sampled from"),
    "~.rollout.agent.agent_loop_config_path": (_OFF, "write the loop as a function, and pass shardwise.agent.rollout"),
    "~.rollout.agent.custom_async_server.*": (_OFF, "the run's own generator answers every call"),
    "~.rollout.over_sample_rate": ((0,), "no request is abandoned"),
    "~.rollout.*_parallel_size": ((1,), "a replica of the generator has only tensor parallelism"),
    "~.actor.optim.optimizer": (("AdamW",), "the optimizer is AdamW"),
    "~.actor.optim.num_cycles": ((0.5,), "a cosine schedule falls once"),
    "~.actor.freeze_vision_tower": (_OFF, "the whole model is trained, or else LoRA adapters on its language model"),
    "~.actor.loss_scale_factor": (_OFF, "the loss is scaled by the longest response"),
    "~.model.*_path": (_OFF, "config, tokenizer and weights all come from actor_rollout_ref.model.path"),
    "~.model.exclude_modules": (_OFF, "name the modules to adapt in actor_rollout_ref.model.target_modules"),
    "~.model.custom_chat_template": (_OFF, "put it in a file, and pass shardwise.data.template=FILE"),
    "~.model.external_lib": (_OFF, "the model must be one that transformers implements"),
    "data.custom_cls.*": (_OFF, "prompts come from files; write your dataset out as parquet"),
    "data.*_max_samples": ((-1,), "all of a file is used; write out the part that you want"),
    "data.video_key": (("videos",), "prompts may have images, but no video"),
    "*sandbox_fusion.url": (_OFF, "call the sandbox from a reward function of your own"),
    "trainer.val_only": (_OFF, "a run always trains"),
    "trainer.default_hdfs_dir": (_OFF, "checkpoints go to a folder"),
    "trainer.v1.trainer_mode": (("sync",), "for asynchronous training, pass shardwise.rollout.ahead=1"),
}
