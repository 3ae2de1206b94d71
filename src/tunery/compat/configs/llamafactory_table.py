"""What each key of a LLaMA-Factory config means here, and what LLaMA-Factory assumes where it is absent."""

from tunery.compat.configs.common import FOUR_BITS, MAX_LENGTH, NO_ADAPTER, SHARED
from tunery.compat.rules import Alias, Combined, Ignored, Key, Refused, by_name
from tunery.compat.table import DEFAULTS as SCRIPT_DEFAULTS
from tunery.compat.table import LOGGED, PLANNED

OWN = by_name(
    {
        "cutoff_len": MAX_LENGTH,
        "lora_rank": Alias("lora_r"),
        "lora_target": Alias("lora_target_modules"),
        "additional_target": Alias("lora_modules_to_save"),
        "stage pref_loss": Combined("method"),
        "pref_beta": Combined("beta"),
        "kto_chosen_weight": Key("desirable_weight"),
        "kto_rejected_weight": Key("undesirable_weight"),
        "finetuning_type": Combined("lora, freeze"),
        "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules": Combined("freeze"),
        "quantization_bit": Combined("quantize"),
        "train_from_scratch": Key("from_scratch"),
        "dataset dataset_dir": Combined("data"),
        "eval_dataset": Combined("eval.data"),
        "max_samples": Combined("data.limit, eval.data.limit"),
        "mix_strategy interleave_probs": Combined("data.weight"),
        "val_size": Combined("eval.holdout"),
        "template": Combined("template"),
        "default_system": Key("system"),
        "enable_thinking preserve_thinking": Combined("template_args"),
        "train_on_prompt mask_history": Combined("train_on"),
        "neat_packing": Combined("batch_size"),
        "add_tokens add_special_tokens": Combined("new_tokens"),
        "resize_vocab": Combined("lora.train"),
        "disable_shuffling": Key("shuffle", {True: False, False: True}),
        "image_max_pixels": Combined("image_size"),
        "freeze_vision_tower freeze_multi_modal_projector": Combined("train_vision"),
        "pure_bf16": Combined("precision"),
        "moe_aux_loss_coef": Key("balancing_loss"),
        "early_stopping_steps": Key("eval.patience"),
        "predict_with_generate": Key("eval.metrics", {True: ["rouge", "bleu"], False: []}),
        (
            "preprocessing_num_workers preprocessing_batch_size overwrite_cache buffer_size "
            "data_shared_file_system flash_attn use_unsloth use_unsloth_gc enable_liger_kernel "
            "use_v1_kernels disable_gradient_checkpointing use_reentrant_gc upcast_layernorm "
            "upcast_lmhead_output use_fast_tokenizer use_kv_cache offload_folder quantization_device_map"
        ): PLANNED,
        (
            "plot_loss print_param_status include_effective_tokens_per_second compute_accuracy "
            "eval_on_each_dataset"
        ): LOGGED,
        "use_swanlab swanlab_project swanlab_run_name swanlab_mode swanlab_api_key": Ignored(
            "that tracker is not supported"
        ),
        "max_length": Ignored("there it only limits generation, as `max_new_tokens` does here"),
        "hf_hub_token": SHARED["token"],
        "do_sample temperature top_p top_k": Ignored("evaluation is greedy"),
        "video_max_pixels video_min_pixels video_fps video_maxlen audio_sampling_rate": Ignored(
            "video and audio are not supported"
        ),
        "image_min_pixels": Refused("Small images are left to the model's processor.", (1024,)),
        "media_dir": Refused("Images are looked for beside the file that names them."),
        "double_quantization": FOUR_BITS,
        "quantization_method": Refused("4-bit quantization uses bitsandbytes.", ("bnb", "bitsandbytes")),
        "quantization_type": Refused(harmless=("nf4",)),
        "adapter_name_or_path": NO_ADAPTER,
        "ref_model ref_model_adapters": Refused("The reference is the model that the run starts from."),
        "reward_model": Refused("Write a recipe, with `method: ppo` and the model in `rewards`."),
        "tokenized_path": Refused(
            "Its rows may differ from `dataset`. Give it as --data, and set this to null."
        ),
        "tool_format": Refused("Tools are rendered by the model's own chat template."),
        "rope_scaling": Refused("Give a folder with that config as the model."),
        "ignore_pad_token_for_loss": Refused(harmless=(True,)),
        "eval_num_beams num_beams": Refused("Evaluation is greedy.", (1,)),
        (
            "use_galore use_apollo use_badam use_adam_mini use_muon use_llama_pro use_dft_loss use_asft_loss "
            "use_eaft_loss use_mca use_kt pissa_init create_new_adapter pref_ftx pref_bco_weight "
            "dpo_label_smoothing ld_alpha shift_attn mixture_of_depths split_special_tokens "
            "new_special_tokens_config freeze_language_model image_do_pan_and_scan crop_to_patches"
        ): Refused(),
    }
)
RULES = SHARED | OWN
DEFAULTS = {name: value for name, value in SCRIPT_DEFAULTS["examples"].items() if name in RULES} | {
    "stage": "sft",
    "finetuning_type": "lora",
    "dataset_dir": "data",
    "max_seq_length": 2048,
    "mix_strategy": "concat",
    "lora_r": 8,
    "lora_alpha": None,
    "lora_dropout": 0,
    "lora_target_modules": "all",
    "freeze_trainable_layers": 2,
    "freeze_trainable_modules": "all",
    "image_max_pixels": 768 * 768,
    "freeze_vision_tower": True,
    "freeze_multi_modal_projector": True,
    "pref_loss": "sigmoid",
    "pref_beta": 0.1,
    "simpo_gamma": 0.5,
}

DATASET = by_name(
    {
        "file_name hf_hub_url": Combined("data.path"),
        "subset": Key("config"),
        "split": Combined("data.split"),
        (
            "formatting ranking columns.prompt columns.query columns.response columns.history "
            "columns.messages columns.system columns.tools columns.images columns.chosen columns.rejected "
            "columns.kto_tag tags.role_tag tags.content_tag tags.user_tag tags.assistant_tag "
            "tags.observation_tag tags.function_tag tags.system_tag"
        ): Combined("data.format"),
        "ms_hub_url om_hub_url file_sha1": Ignored("only `file_name` and `hf_hub_url` are read"),
        "columns.videos columns.audios": Refused("Video and audio cannot be trained on."),
        "num_samples": Refused("A limit takes the first rows here: give max_samples in its place."),
        "script_url cloud_file_name folder": Refused("Download the rows, and give their `file_name`."),
    }
)
"""An entry of dataset_info.json."""
