"""What each of their flags means here, and what they assume where a command says nothing."""

from typing import Any, Literal

from tunery.compat.rules import Combined, Ignored, Key, Refused, Rule, by_name

Script = Literal["any", "examples", "trl"]
"""Whose flag it is: the Trainer's or both scripts', an example script's, or TRL's."""


OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "adamw_hf"), "adamw"),
    **dict.fromkeys(("adamw_apex_fused", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit"), "adamw8bit"),
}
_SCHEDULES = {name: name for name in ("linear", "cosine", "constant")} | {"constant_with_warmup": "constant"}
PLANNED = Ignored("tunery tunes speed and memory itself")
LOGGED = Ignored("every step is logged")
_SEEDED = Ignored("`seed` controls all randomness")
_PREDICTED = Ignored("predict afterwards, with `tunery predict RUN --data FILE --to FILE`")

_TABLE: dict[Script, dict[str, Rule]] = {
    "any": {
        "model_name_or_path": Key("model"),
        "model_revision": Key("revision"),
        "trust_remote_code": Key("trust_remote_code"),
        "output_dir": Key("out"),
        "dataset_name dataset_config": Combined("data"),
        "streaming": Combined("data.limit, eval.data.limit"),
        "per_device_train_batch_size gradient_accumulation_steps": Combined("batch_size"),
        "num_train_epochs max_steps": Combined("epochs, steps"),
        "learning_rate": Key("lr"),
        "lr_scheduler_type": Key("schedule", _SCHEDULES),
        "warmup_steps warmup_ratio": Combined("warmup"),
        "optim": Key("optimizer", OPTIMIZERS),
        "weight_decay": Key("weight_decay"),
        "adam_beta1 adam_beta2": Combined("betas"),
        "adam_epsilon": Key("eps"),
        "max_grad_norm": Key("clip"),
        "seed": Key("seed"),
        "max_seq_length": Key("max_length"),
        "train_sampling_strategy": Key("shuffle", {"random": True, "sequential": False}),
        "bf16 fp16 dtype torch_dtype": Combined("precision"),
        "use_cpu no_cuda": Key("device", {True: "cpu", False: "auto"}),
        "torch_compile": Key("compile"),
        "num_processes nproc_per_node": Key("devices"),
        "fsdp": Combined("shard"),
        "do_train": Combined("method"),
        "do_eval eval_strategy evaluation_strategy eval_steps logging_steps": Combined("eval.every"),
        "load_best_model_at_end metric_for_best_model greater_is_better": Combined("eval.best, eval.goal"),
        "save_strategy save_steps save_total_limit": Combined("save.every, save.keep"),
        "report_to": Combined("trackers"),
        "overwrite_output_dir resume_from_checkpoint": Combined("overwrite, resume"),
        (
            "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing "
            "activation_checkpointing_kwargs auto_find_batch_size per_device_eval_batch_size "
            "eval_accumulation_steps torch_empty_cache_steps use_liger_kernel liger_kernel_config use_cache "
            "tf32 bf16_full_eval fp16_full_eval torch_compile_backend torch_compile_mode attn_implementation "
            "low_cpu_mem_usage dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
            "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order "
            "length_column_name fsdp_config accelerator_config ddp_find_unused_parameters ddp_bucket_cap_mb "
            "ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout local_rank"
        ): PLANNED,
        (
            "logging_strategy logging_first_step logging_dir logging_nan_inf_filter log_level "
            "log_level_replica log_on_each_node disable_tqdm include_num_input_tokens_seen "
            "skip_memory_metrics debug"
        ): LOGGED,
        (
            "eval_on_start eval_delay prediction_loss_only eval_do_concat_batches eval_use_gather_object "
            "include_for_metrics batch_eval_metrics"
        ): Ignored("evaluation starts with the untrained model, and keeps no logits"),
        (
            "save_only_model save_safetensors save_on_each_node enable_jit_checkpoint ignore_data_skip "
            "restore_callback_states_from_checkpoint"
        ): Ignored("a checkpoint always holds everything that `tunery resume` needs"),
        "full_determinism data_seed": _SEEDED,
        "remove_unused_columns label_names": Ignored("columns are detected, or named with `columns`"),
        "run_name project trackio_space_id trackio_bucket_id trackio_static_space_id": Ignored(
            "a run is named after its folder, or by the tracker's own variables, such as WANDB_NAME"
        ),
        ("push_to_hub hub_model_id hub_private_repo hub_strategy hub_always_push hub_revision"): Ignored(
            "upload afterwards, with `tunery export RUN --to PATH --push REPO`"
        ),
        "token hub_token use_auth_token": Ignored("log in with `hf auth login`, or set HF_TOKEN"),
        "do_predict": _PREDICTED,
        "deepspeed parallelism_config": Refused("To spread a model over devices, give --shard."),
        "label_smoothing_factor neftune_noise_alpha": Refused(harmless=(None, 0)),
        "average_tokens_across_devices": Refused(harmless=(True,)),
        (
            "lr_scheduler_kwargs optim_args optim_target_modules dataloader_drop_last group_by_length"
        ): Refused(),
    },
    "examples": {
        "task_name train_file validation_file dataset_config_name": Combined("data, eval.data"),
        "max_train_samples max_eval_samples": Combined("data.limit, eval.data.limit"),
        "train_split_name validation_split_name": Combined("data.split, eval.data.split"),
        "validation_split_percentage": Combined("eval.holdout"),
        "tokenizer_name": Key("tokenizer"),
        "block_size max_source_length": Key("max_length"),
        "line_by_line": Key("documents", {True: "line", False: "file"}),
        "mlm_probability": Key("mask_rate"),
        "text_column_names remove_columns": Combined("columns.text"),
        "label_column_name": Key("columns.label"),
        "do_regression": Key("task", {True: "regression", False: "single_label"}),
        "text_column": Key("columns.prompt"),
        "summary_column": Key("columns.completion"),
        "source_prefix": Key("system"),
        "max_target_length val_max_target_length generation_max_length": Combined("max_new_tokens"),
        "predict_with_generate": Key("eval.metrics", {True: ["rouge"], False: []}),
        "pad_to_max_length preprocessing_num_workers overwrite_cache use_fast_tokenizer": PLANNED,
        "cache_dir": Ignored("HF_HOME and TUNERY_CACHE say where the caches are"),
        "test_file test_split_name max_predict_samples": _PREDICTED,
        "ignore_mismatched_sizes": Ignored("a head of another size is always replaced"),
        "shuffle_train_dataset": Combined("shuffle"),
        "shuffle_seed": _SEEDED,
        "metric_name remove_splits": Ignored(
            "columns and metrics are detected, or named with `columns` and `eval.metrics`"
        ),
        "model_type config_name config_overrides": Refused(
            "Give a folder with the config as the model, and --from-scratch for random weights."
        ),
        "source_lang target_lang forced_bos_token": Refused(
            "Give --format, a function from a row to its prompt and completion."
        ),
        "lang": Refused("A multilingual model keeps its tokenizer's language."),
        "text_column_delimiter": Refused("Columns are joined by a blank line.", (" ", "\n", "\\n")),
        "num_beams generation_num_beams": Refused("Evaluation is greedy.", (None, 1)),
        "keep_linebreaks ignore_pad_token_for_loss": Refused(harmless=(True,)),
        "sortish_sampler generation_config resize_position_embeddings": Refused(),
    },
    "trl": {
        "dataset_train_split dataset_test_split": Combined("data.split, eval.data.split"),
        "dataset_streaming": Combined("data.limit, eval.data.limit"),
        "dataset_text_field": Combined("columns.text"),
        "max_length": Key("max_length"),
        "chat_template_path": Key("template"),
        "eos_token": Key("eos_token"),
        "assistant_only_loss completion_only_loss": Combined("train_on"),
        "packing": Combined("batch_size"),
        "use_peft lora_r lora_alpha lora_dropout lora_target_modules lora_modules_to_save": Combined("lora"),
        "use_dora use_rslora": Combined("lora"),
        "load_in_4bit": Key("quantize", {True: "4bit", False: None}),
        (
            "padding_free pad_to_multiple_of pad_token eval_packing dataset_num_proc "
            "activation_offloading ignore_bias_buffers bnb_4bit_quant_storage"
        ): PLANNED,
        "shuffle_dataset": Combined("shuffle"),
        "packing_strategy": Refused("Examples are never split or joined.", ("bfd",)),
        "truncation_mode": Refused(harmless=("keep_start",)),
        "loss_type": Combined("method"),
        "cpo_alpha": Refused("SimPO has no supervised term here.", (0,)),
        "disable_dropout": Refused("Preferences are learned with dropout off.", (True,)),
        "f_divergence_type": Refused(harmless=("reverse_kl",)),
        "max_completion_length max_prompt_length": Refused("The whole row is truncated at max_length."),
        "label_smoothing alpha ld_alpha loss_weights use_weighting sync_ref_model": Refused(),
        "precompute_ref_log_probs precompute_ref_batch_size padding_value generate_during_eval": PLANNED,
        "lora_task_type": Refused(harmless=("CAUSAL_LM",)),
        "bnb_4bit_quant_type": Refused(harmless=("nf4",)),
        "router_aux_loss_coef": Key("balancing_loss"),
        "load_in_8bit": Refused("Give --load_in_4bit."),
        "datasets test_split_size": Refused("Give --data, which takes a list, and --eval.holdout."),
        "model_init_kwargs dataset_kwargs lora_target_parameters use_bnb_nested_quant": Refused(),
    },
}

FLAGS: dict[str, tuple[Script, Rule]] = {
    name: (script, rule) for script, rules in _TABLE.items() for name, rule in by_name(rules).items()
}
RULES = {name: rule for name, (_, rule) in FLAGS.items()}
TRAINER = by_name(_TABLE["any"])
"""The rules that hold for every tool that is built on the Trainer."""

OPTIMIZER_DEFAULTS = {
    "optim": "adamw_torch_fused",
    "weight_decay": 0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "max_grad_norm": 1.0,
    "train_sampling_strategy": "random",
    "seed": 42,
}
"""The Trainer's, which all the tools keep."""
TRL_BETA = 0.1
"""The default of each of TRL's preference trainers."""
_COMMON = OPTIMIZER_DEFAULTS | {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "eval_strategy": "no",
    "logging_steps": 500,
    "save_strategy": "steps",
    "save_steps": 500,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
}
DEFAULTS: dict[Script, dict[str, Any]] = {
    "examples": _COMMON | {"validation_split_percentage": 5},
    "trl": _COMMON
    | {"learning_rate": 2e-5, "logging_steps": 10, "max_length": 1024, "dataset_test_split": "test"},
}
"""Listed even where tunery's are the same, so that a change of ours cannot change what a command learns."""

SCRIPT_METHODS = {
    "classify": ("task_name", "text_column_names", "label_column_name", "do_regression"),
    "mlm": ("mlm_probability", "line_by_line"),
    "text": ("block_size",),
    "sft": ("text_column", "summary_column", "source_prefix", "max_source_length", "predict_with_generate"),
}
"""The flags that tell which example script a command was for."""

TRL_LOSSES = {
    "sft": ("nll", "chunked_nll"),
    "dpo": ("sigmoid",),
    "kto": ("kto",),
    "simpo": ("simpo",),
    "orpo": (),
}
"""The methods that TRL's commands can be for, each with its values of --loss_type."""
TRL_PREFERENCES = TRL_LOSSES.keys() - {"sft"}

GLUE = "nyu-mll/glue"
GLUE_TASKS = ("cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb", "wnli")
METRIC_NAMES = {
    "matthews_correlation": "matthews",
    "spearmanr": "spearman",
    "mean_token_accuracy": "token_accuracy",
}
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "auto": "auto"}
