"""An adapter from another tool gives the logits that it gave there, or is refused."""

import shutil

import peft
import pytest
import torch
import transformers
from foreign_adapters import edit_config, load, logits, save_adapter, save_multimodal
from safetensors.torch import load_file, save_file

import tunery
from tunery.core.errors import ModelError
from tunery.models.loading.locating import locate
from tunery.models.loading.lora import merge_adapter
from tunery.models.loading.pretrained import load_model
from tunery.run.resolving import resolve
from tunery.settings.loading import make_recipe

CAUSAL, WRAPPER = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
WEIGHTS = "adapter_model.safetensors"


def merged(folder):
    return load_model(locate(str(folder)), CAUSAL)


def assert_gives(model, expected):
    torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=1e-4)


def rename(folder, old, new):
    weights = {key.replace(old, new): value.clone() for key, value in load_file(folder / WEIGHTS).items()}
    (folder / WEIGHTS).unlink()
    save_file(weights, folder / WEIGHTS)


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    return {name: save_multimodal(tmp_path_factory.mktemp("base"), name) for name in ("qwen3.5", "gemma3")}


def text_only(folder):
    whole = load(folder, WRAPPER)
    model = CAUSAL.from_config(whole.config.text_config)
    model.model.load_state_dict(whole.model.language_model.state_dict())
    model.lm_head.weight = whole.lm_head.weight
    model.name_or_path = str(folder)
    return model


@pytest.mark.parametrize("family", ["qwen3.5", "gemma3"])
@pytest.mark.parametrize("trained_on", ["wrapper", "text"])
def test_an_adapter_of_one_class_applies_to_the_other(multimodal, tmp_path, family, trained_on):
    models = [load(multimodal[family], WRAPPER), text_only(multimodal[family])]
    source, target = models if trained_on == "wrapper" else models[::-1]
    body = "model.language_model" if trained_on == "wrapper" else "model"
    expected = save_adapter(
        source,
        tmp_path,
        target_modules=rf"{body}\.layers.*\.(q_proj|down_proj)",
        rank_pattern={f"^{body}.layers.0.mlp.down_proj": 2},
        alpha_pattern={"q_proj": 3},
        modules_to_save=[f"{body}.norm"],
        trainable_token_indices={f"{body}.embed_tokens": [7, 8]},
    )
    assert not torch.allclose(logits(target), expected, atol=1e-2)
    assert_gives(merge_adapter(target, locate(str(tmp_path))), expected)


def test_short_targets_do_not_reach_a_tower_that_the_adapter_never_saw(multimodal, tmp_path):
    expected = save_adapter(text_only(multimodal["gemma3"]), tmp_path)
    assert_gives(merged(tmp_path), expected)


def test_weights_for_a_tower_that_is_not_there_are_refused(multimodal, tmp_path):
    save_adapter(load(multimodal["gemma3"], WRAPPER), tmp_path)
    with pytest.raises(ModelError, match=r"does not fit its base: .*vision_tower"):
        merge_adapter(text_only(multimodal["gemma3"]), locate(str(tmp_path)))


def test_the_layout_of_an_older_transformers_applies(multimodal, tmp_path):
    expected = save_adapter(load(multimodal["gemma3"], WRAPPER), tmp_path)
    rename(tmp_path, "model.model.language_model.", "model.language_model.model.")
    rename(tmp_path, "model.model.vision_tower.", "model.vision_tower.vision_model.")
    assert_gives(merged(tmp_path), expected)


def test_a_run_starts_from_the_loss_of_an_adapter_on_the_published_class(multimodal, job, tmp_path):
    base = load(multimodal["qwen3.5"], WRAPPER)
    save_adapter(base, tmp_path / "adapter", target_modules=["q_proj", "down_proj"])
    whole = shutil.copytree(multimodal["qwen3.5"], tmp_path / "whole")
    peft.PeftModel.from_pretrained(
        load(whole, WRAPPER), tmp_path / "adapter"
    ).merge_and_unload().save_pretrained(whole)
    adapted, expected, bare = (
        tunery.evaluate(model, data=job["data"], device="cpu", precision="fp32", to=tmp_path / "to")[0][
            "metrics"
        ]
        for model in (tmp_path / "adapter", whole, multimodal["qwen3.5"])
    )
    assert adapted == pytest.approx(expected, rel=1e-5) and adapted != pytest.approx(bare, rel=1e-3)


@pytest.mark.parametrize(
    ("old", "new"), [("base_model.model.", ""), (".weight", ".default.weight"), ("model.model.", "model.")]
)
def test_other_spellings_of_the_keys_apply(tiny, tmp_path, old, new):
    expected = save_adapter(load(tiny()), tmp_path)
    rename(tmp_path, old, new)
    assert_gives(merged(tmp_path), expected)


ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "saved embeddings": {},
    "modules to save": {"modules_to_save": ENDS},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "tied modules to save": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "adapted embeddings": {"target_modules": ["q_proj", *ENDS]},
    "trained rows": {"trainable_token_indices": [7, 8]},
}


@pytest.mark.parametrize(("change", "tied"), [(-16, True), (64, False)], ids=["cut", "padded"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_vocabulary_is_the_one_that_the_adapter_had(tiny, tmp_path, kind, change, tied):
    model = load(tiny(vocab_size=400, tie_word_embeddings=tied))
    model.resize_token_embeddings(400 + change, mean_resizing=False)
    model.get_input_embeddings().weight.data[:10] += 0.1  # as if they had been trained
    expected = save_adapter(
        model, tmp_path / "adapter", saving={"save_embedding_layers": True}, **KINDS[kind]
    )
    merged(tmp_path / "adapter").save_pretrained(tmp_path / "whole")
    assert_gives(load(tmp_path / "whole"), expected)


def test_new_tokens_whose_rows_were_not_saved_bring_a_warning(tiny, job, tmp_path, capsys):
    model, tokenizer = load(tiny()), transformers.AutoTokenizer.from_pretrained(tiny())
    tokenizer.add_tokens(["<new>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    save_adapter(model, tmp_path / "adapter", saving={"save_embedding_layers": False})
    tokenizer.save_pretrained(tmp_path / "adapter")
    resolve(make_recipe(job | {"model": tmp_path / "adapter"}))
    assert "holds no embeddings for them" in capsys.readouterr().err


def test_saved_embeddings_that_were_trained_apart_are_untied(tiny, tmp_path):
    model = load(tiny())
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    expected = save_adapter(model, tmp_path, saving={"save_embedding_layers": True})
    assert_gives(merged(tmp_path), expected)


TARGETS = {"target_modules": ["q_proj", "down_proj"]}
TYPES = {
    "dora": peft.LoraConfig(use_dora=True, use_rslora=True, bias="all", **TARGETS),
    "pissa": peft.LoraConfig(init_lora_weights="pissa", layers_to_transform=[1], **TARGETS),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": peft.LoHaConfig(target_modules=["q_proj", "lm_head"]),
    "adalora": peft.AdaLoraConfig(total_step=10, **TARGETS),
    "vera": peft.VeraConfig(r=4, **TARGETS),
}


@pytest.mark.parametrize("kind", TYPES)
def test_other_types_that_merge_apply(tiny, tmp_path, kind):
    expected = save_adapter(load(tiny(attention_bias=True)), tmp_path, TYPES[kind])
    assert_gives(merged(tmp_path), expected)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING, which cannot be merged"),
        ({"peft_type": "NEXT_YEARS"}, "NEXT_YEARS"),
        ({"use_next_years_trick": True}, "sets use_next_years_trick"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [3]}, "sets alora_invocation_tokens"),
        ({"megatron_config": {"size": 1}}, "sets megatron_config"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed its base"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "."}, "names no base other than itself"),
        ({"base_model_name_or_path": "./not/here"}, "It is the base of the adapter"),
    ],
)
def test_what_cannot_apply_is_refused_before_weights_load(tiny, job, tmp_path, request, changes, said):
    save_adapter(load(tiny()), folder := tmp_path / "adapter")
    edit_config(folder, **changes)
    request.getfixturevalue("no_weights")
    request.getfixturevalue("monkeypatch").chdir(folder)
    with pytest.raises(ModelError, match=said):
        tunery.train(**job | {"model": folder})


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"r": 8}, r"has the shape \[4, 32\], where \[8, 32\]"),
        ({"modules_to_save": ["lm_head"]}, "only one of the two has .*lm_head"),
        ({"target_modules": ["q_proj", "v_proj", "k_proj"]}, "only one of the two has .*k_proj"),
        ({"target_modules": ["q_proj"]}, "only one of the two has .*v_proj"),
        ({"target_modules": ["qkv"]}, "qkv"),
        ({"use_dora": True}, "only one of the two has .*magnitude"),
    ],
)
def test_a_config_that_does_not_describe_the_weights_is_refused(tiny, tmp_path, changes, said):
    save_adapter(load(tiny()), tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ModelError, match=f"does not fit its base: .*{said}"):
        merged(tmp_path)


def test_a_config_beside_an_adapter_must_be_its_bases(tiny, tmp_path):
    expected = save_adapter(load(tiny()), tmp_path)
    shutil.copy(tiny() / "config.json", tmp_path)
    edit_config(tmp_path, "config.json", use_cache=False, pad_token_id=1, dtype="bfloat16")
    assert_gives(merged(tmp_path), expected)
    edit_config(tmp_path, "config.json", rope_parameters={"rope_type": "linear", "factor": 2.0})
    with pytest.raises(ModelError, match=r"has rope_parameters: .*linear"):
        merged(tmp_path)
    shutil.copy(tiny() / "model.safetensors", tmp_path)
    with pytest.raises(ModelError, match="both a whole model and an adapter"):
        merged(tmp_path)


class Touch:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return self.file.touch, ()


def test_a_bin_file_gives_tensors_and_runs_no_code(tiny, tmp_path):
    expected = save_adapter(load(tiny()), tmp_path, saving={"safe_serialization": False})
    assert_gives(merged(tmp_path), expected)
    torch.save({"weight": Touch(tmp_path / "ran")}, tmp_path / "adapter_model.bin")
    with pytest.raises(ModelError, match="holds more than tensors"):
        merged(tmp_path)
    assert not (tmp_path / "ran").exists()
