"""What each key of an Axolotl config means here, and what Axolotl assumes where it is absent."""

from tunery.compat.configs.common import FOUR_BITS, IN_TRACKER, MAX_LENGTH, NO_ADAPTER, SHARED
from tunery.compat.rules import Alias, Combined, Ignored, Key, Refused, by_name
from tunery.compat.table import LOGGED, OPTIMIZER_DEFAULTS, PLANNED
from tunery.compat.table import RULES as TRL

OWN = by_name(
    {
        "base_model": Alias("model_name_or_path"),
        "revision_of_model": Alias("model_revision"),
        "tokenizer_config": Alias("tokenizer_name"),
        "sequence_len": MAX_LENGTH,
        "micro_batch_size": Alias("per_device_train_batch_size"),
        "num_epochs": Alias("num_train_epochs"),
        "optimizer": Alias("optim"),
        "lr_scheduler": Alias("lr_scheduler_type"),
        "sample_packing": Alias("packing"),
        "peft_use_dora": Alias("use_dora"),
        "peft_use_rslora": Alias("use_rslora"),
        "batch_size": Combined("batch_size"),
        "datasets pretraining_dataset": Combined("data"),
        "test_datasets": Combined("eval.data"),
        "val_set_size": Combined("eval.holdout"),
        "evals_per_epoch": Combined("eval.every"),
        "saves_per_epoch": Combined("save.every"),
        "early_stopping_patience": Key("eval.patience"),
        "rl reward_model": Combined("method"),
        "rl_beta dpo_beta orpo_alpha": Combined("beta"),
        "kto_desirable_weight": Key("desirable_weight"),
        "kto_undesirable_weight": Key("undesirable_weight"),
        "cpo_alpha": TRL["cpo_alpha"],
        "adapter lora_target_linear": Combined("lora"),
        "load_in_4bit load_in_8bit": Combined("quantize"),
        "unfrozen_parameters": Combined("freeze"),
        "reinit_weights": Key("from_scratch"),
        "train_on_inputs": Combined("train_on"),
        "excess_length_strategy": Key("long_rows", {"drop": "drop", "truncate": "truncate", "raise": "fail"}),
        "curriculum_sampling": Key("shuffle", {True: False, False: True}),
        "chat_template chat_template_jinja": Combined("template"),
        "chat_template_kwargs": Key("template_args"),
        "default_system_message": Combined("system"),
        "special_tokens.eos_token": Key("eos_token"),
        "tokens special_tokens.additional_special_tokens": Combined("new_tokens"),
        "special_tokens.bos_token special_tokens.unk_token": Combined("tokenizer"),
        "image_size": Key("image_size"),
        "processor_type freeze_mm_modules": Combined("train_vision"),
        "bfloat16 float16 float32": Combined("precision"),
        "fsdp_config": Combined("shard"),
        "plugins": Combined("compile"),
        "use_wandb wandb_project wandb_mode use_mlflow mlflow_tracking_uri use_tensorboard": Combined(
            "trackers"
        ),
        "wandb_log_model": Key(
            "log_model", {"end": "end", "checkpoint": "checkpoint", False: None, "false": None}
        ),
        (
            "strict dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory "
            "num_dataset_shards_to_save skip_prepare_dataset eval_batch_size eval_sample_packing "
            "sample_packing_group_size sample_packing_bin_size sample_packing_eff_est "
            "sample_packing_mp_start_method pad_to_sequence_len pad_to_multiple_of multipack_real_batches "
            "batch_flattening pretrain_multipack_buffer_size streaming_multipack_buffer_size "
            "flash_attention xformers_attention sdp_attention flex_attention eager_attention flash_optimum "
            "flex_attn_compile_kwargs flash_attn_cross_entropy flash_attn_fuse_mlp flash_attn_fuse_qkv "
            "flash_attn_rms_norm gemma4_hybrid_attn_impl large_head_attention flash_attn_d512 sdpa_varlen "
            "fused_attn_kernel experts_implementation use_kernels use_scattermoe use_sonicmoe "
            "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel cut_cross_entropy "
            "chunked_cross_entropy chunked_cross_entropy_num_chunks tiled_mlp tiled_mlp_num_shards "
            "liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm liger_glu_activation "
            "liger_swiglu liger_cross_entropy liger_fused_linear_cross_entropy llama4_linearized_experts "
            "dpo_use_liger_kernel dpo_padding_free precompute_ref_log_probs selective_checkpointing "
            "activation_offloading layer_offloading gc_steps gc_collect_steps torch_compile_options "
            "deepcompile fsdp_version fsdp_final_state_dict_type dp_shard_size dp_replicate_size ddp "
            "device_map max_memory gpu_memory_limit lora_on_cpu qlora_sharded_model_loading "
            "experimental_skip_move_to_device embeddings_skip_upcast fp32_norms peft_autocast_adapter_dtype "
            "resize_token_embeddings_to_32x tokenizer_use_fast"
        ): PLANNED,
        "include_tokens_per_second include_tkps profiler_steps profiler_steps_start": LOGGED,
        (
            "wandb_entity wandb_name wandb_run_id wandb_watch mlflow_experiment_name "
            "mlflow_run_name hf_mlflow_log_artifacts"
        ): IN_TRACKER,
        "use_comet comet_project_name use_trackio trackio_project_name trackio_run_name": Ignored(
            "that tracker is not supported"
        ),
        (
            "model_type type_of_model tokenizer_type lora_fan_in_fan_out "
            "is_llama_derived_model is_mistral_derived_model is_qwen_derived_model is_falcon_derived_model "
            "model_quantization_config_kwargs.dequantize tokenizer_save_jinja_files"
        ): Ignored("the model's own files say how to load it"),
        "special_tokens.pad_token": Ignored("padding is never trained or attended to"),
        "eot_tokens": Ignored("the chat template shows which token ends a turn"),
        "shuffle_merged_datasets shuffle_before_merging_datasets": Ignored("each epoch is shuffled anyway"),
        "loss_watchdog_threshold loss_watchdog_patience": Ignored("to stop on a high loss, give `callbacks`"),
        "eval_table_size eval_max_new_tokens generate_samples num_generation_samples": Ignored(
            "`eval.samples` says how many completions are logged"
        ),
        "save_first_step": SHARED["save_only_model"],
        "hf_use_auth_token": SHARED["token"],
        "auto_resume_from_checkpoints": Alias("resume_from_checkpoint"),
        (
            "bnb_config_kwargs.bnb_4bit_use_double_quant bnb_config_kwargs.bnb_4bit_compute_dtype "
            "bnb_config_kwargs.bnb_4bit_quant_storage bnb_config_kwargs.llm_int8_has_fp16_weight"
        ): FOUR_BITS,
        "bnb_config_kwargs.bnb_4bit_quant_type": Refused(harmless=("nf4",)),
        "model_quantization_config": Refused("A model is read as it is stored.", ("Mxfp4Config",)),
        "lora_model_dir": NO_ADAPTER,
        "trl vllm": Refused("To learn from rewards, write a recipe with `method: grpo`."),
        "qat quantization": Refused("There is no quantization-aware training."),
        "center_rewards_coefficient": Refused("Rewards are not pulled towards zero."),
        "num_labels": Refused("A reward model has one output.", (1,)),
        "dpo_loss_type": Refused("DPO has the sigmoid loss only.", ("sigmoid", ["sigmoid"])),
        "cosine_min_lr_ratio": Refused("Schedules end at 0."),
        "cosine_constant_lr_ratio": Refused("Schedules end at the last step.", (0, 1)),
        "context_parallel_size sequence_parallel_degree tensor_parallel_size": Refused(
            "Only data parallelism is supported: set this to 1, and give --shard and --batch-size.", (1,)
        ),
        (
            "base_model_config model_config overrides_of_model_config overrides_of_model_kwargs rope_scaling"
        ): Refused("Give a folder with that config as the model."),
        "pretrain_multipack_attn": Refused("Set this to true, with --join-documents.", (True,)),
        (
            "gptq peft relora relora_steps lisa_n_layers lora_target_parameters lora_rank_pattern "
            "lora_alpha_pattern peft_layers_to_transform peft_layer_replication peft_init_lora_weights "
            "peft_trainable_token_indices quantize_moe_experts embedding_lr embedding_lr_scale lr_groups "
            "lr_quadratic_warmup process_reward_model dpo_label_smoothing dpo_use_weighting dpo_norm_loss "
            "rpo_alpha use_eaft use_pose scaling_softmax sage_attention s2_attention min_sample_len "
            "max_prompt_len eval_sequence_len dataset_exact_deduplication dataset_shard_num "
            "sample_packing_sequentially added_tokens_overrides fix_untrained_tokens shrink_embeddings "
            "ebft diffusion use_ray tokenizer_legacy "
            "tokenizer_use_mistral_common trainer_cls role_boundaries processor_kwargs image_resize_algorithm"
        ): Refused(),
    }
)
RULES = SHARED | OWN
DEFAULTS = OPTIMIZER_DEFAULTS | {
    "output_dir": "model-out",
    "max_seq_length": 512,
    "excess_length_strategy": "drop",
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 1,
    "lr_scheduler_type": "cosine",
    "warmup_ratio": 0.03,
    "eval_strategy": "no",
    "save_strategy": "epoch",
    "save_total_limit": 4,
    "simpo_gamma": 0.5,
}

DATASET = by_name(
    {
        "path data_files": Combined("data.path"),
        "name": Key("config"),
        "revision": Key("revision"),
        "split": Combined("data.split, data.limit"),
        (
            "type field text_column field_messages field_tools field_thinking field_chosen field_rejected "
            "message_property_mappings message_field_role message_field_content message_field_training roles"
        ): Combined("data.columns, data.format"),
        "chat_template chat_template_jinja": Combined("template"),
        "roles_to_train": Combined("train_on"),
        "ds_type": Ignored("a file's kind is detected"),
        "preprocess_shards": PLANNED,
        "template_thinking_key": Ignored("the chat template shows where it reads reasoning"),
        "train_on_eos train_on_eot": Refused("The end of every trained turn is trained.", ("turn",)),
        "message_field_training_detail": Refused("A response is trained as a whole."),
        "drop_system_message split_thinking input_transform": Refused("Give --data.format, a function."),
        "shards shards_idx skip trust_remote_code": Refused(),
    }
)
"""An entry of `datasets`."""
PROMPT = by_name(
    {
        (
            "field_system field_instruction field_input field_output system_prompt system_format format "
            "no_input_format"
        ): Combined("data.format")
    }
)
PREFERENCE = by_name(
    {
        "field_system field_prompt field_chosen field_rejected field_completion field_label prompt_format": (
            Combined("data.format")
        ),
        **{
            f"{part}_format": Refused("A response is its text and the EOS token.", (f"{{{part}}}",))
            for part in ("chosen", "rejected", "completion")
        },
    }
)
"""A `type` that is spelt out, for supervised rows and for preferences."""
