"""Axolotl's and LLaMA-Factory's configs."""

import json

import pytest
import yaml
from tiny_models import chat_rows, write_jsonl
from transformers import AutoTokenizer

import tunery
from tunery.cli.main import main
from tunery.compat.reading import read_settings
from tunery.core.errors import SettingError, TuneryError
from tunery.run.job import new_job
from tunery.settings.loading import as_plain, make_recipe

TURNS = [("user", "Say red"), ("assistant", "red"), ("user", "Say cat"), ("assistant", "cat runs")]
TASKS = [
    {"instruction": "Say it", "input": "blue dog", "output": "blue dog", "system": "Be small"},
    {"instruction": "Say bird", "input": "", "output": "bird", "system": "Be small"},
]


def chat(role="role", content="content", **speakers):
    return [{role: speakers.get(who, who), content: text} for who, text in TURNS]


@pytest.fixture
def axolotl(tiny, tmp_path):
    """Writes a config for `rows`, whose entry in `datasets` is `entry`."""

    def write(rows=None, entry=None, **keys):
        rows = rows or [
            {"messages": [*chat()[:2], {"role": "user", "content": str(i)}, chat()[3]]} for i in range(20)
        ]
        source = {"path": str(write_jsonl(tmp_path / "rows.jsonl", rows)), "type": "chat_template"}
        config = {"base_model": str(tiny()), "learning_rate": 1e-3, "datasets": [source | (entry or {})]}
        (path := tmp_path / "axolotl.yml").write_text(yaml.safe_dump(config | keys))
        return path

    return write


@pytest.fixture
def factory(tiny, tmp_path):
    """Writes a config for `rows`, whose entry in dataset_info.json is `entry`."""

    def write(rows=TASKS, entry=None, **keys):
        (data := tmp_path / "data").mkdir(exist_ok=True)
        (data / "mine.json").write_text(json.dumps(rows))
        (data / "dataset_info.json").write_text(
            json.dumps({"mine": {"file_name": "mine.json", **(entry or {})}})
        )
        config = {"model_name_or_path": str(tiny()), "stage": "sft", "dataset": "mine"}
        (path := tmp_path / "factory.yaml").write_text(yaml.safe_dump(config | keys))
        return path

    return write


def recipe_of(path, **flags):
    return as_plain(make_recipe(read_settings(path, flags)))


def picked(recipe, keys):
    return [recipe[key] for key in keys.split()]


def examples(path, **flags):
    """Each example's first sequence, as pairs of a token and whether it is trained."""
    (found,) = new_job(make_recipe(read_settings(path, flags))).sets["train"].values()
    parts = [found[i].parts[0] for i in range(len(found))]
    return [list(zip(part.ids.tolist(), map(bool, part.weights), strict=True)) for part in parts]


@pytest.fixture
def tokens(tiny):
    """Pieces of text, each tokenized alone as both tools do, of which every second one is trained."""
    encode = AutoTokenizer.from_pretrained(tiny()).encode
    return lambda *pieces: [(token, i % 2 == 1) for i, piece in enumerate(pieces) for token in encode(piece)]


def test_axolotls_defaults_fill_what_is_unsaid(axolotl):
    recipe = recipe_of(axolotl(wandb_project=None, special_tokens=None))
    keys = (
        "method batch_size epochs schedule warmup seed max_length long_rows precision lora train_on trackers"
    )
    assert picked(recipe, keys) == ["sft", 1, 1, "cosine", 0.03, 42, 512, "drop", "auto", None, "answers", []]
    assert recipe["save"] == {"every": "epoch", "keep": 4}
    assert recipe_of(axolotl(max_steps=5000))["warmup"] == 100


def test_llama_factorys_defaults_fill_what_is_unsaid(factory):
    recipe = recipe_of(factory())
    keys = "method batch_size epochs lr schedule seed max_length precision bad_rows"
    assert picked(recipe, keys) == ["sft", 8, 3, 5e-5, "linear", 42, 2048, "fp32", "skip"]
    assert picked(recipe["lora"], "rank alpha dropout targets train") == [8, None, 0, None, []]
    lora = recipe_of(factory(lora_rank=4, lora_target="q_proj, v_proj", additional_target="norm"))["lora"]
    assert picked(lora, "rank targets train") == [4, ["q_proj", "v_proj"], ["norm"]]


def test_no_hyperparameter_is_left_to_our_defaults(axolotl, factory):
    keys = "warmup shuffle optimizer weight_decay betas eps clip"
    for path in (axolotl(warmup_steps=0), factory()):
        assert picked(read_settings(path, {}), keys) == [0, True, "adamw", 0, [0.9, 0.999], 1e-8, 1]
    rows = [{"question": "Say red", "completion": "red", "label": False}]
    assert read_settings(axolotl(rows, {"type": "chatml.intel"}, rl="kto"), {})["beta"] == 0.1
    assert not read_settings(axolotl(curriculum_sampling=True), {})["shuffle"]


def test_axolotl_counts_batches_intervals_and_held_out_rows(axolotl):
    path = axolotl(
        micro_batch_size=2, gradient_accumulation_steps=2, num_epochs=2, evals_per_epoch=2, val_set_size=4
    )
    recipe = recipe_of(path)
    assert (recipe["batch_size"], recipe["eval"]["holdout"], recipe["eval"]["every"]) == (4, 0.2, 2)
    assert recipe_of(path, devices=3)["batch_size"] == 12
    assert recipe_of(path, micro_batch_size="3")["batch_size"] == 6
    assert recipe_of(path, batch_size=5, devices=3)["batch_size"] == 5
    assert recipe_of(axolotl(batch_size=6, micro_batch_size=2))["batch_size"] == 6


def test_a_packed_batch_counts_blocks(axolotl):
    path = axolotl([{"messages": chat()}] * 12, micro_batch_size=2, sample_packing=True)
    assert recipe_of(path, sequence_len=3 * len(examples(path)[0]) + 1)["batch_size"] == 6


@pytest.mark.parametrize(("split", "rows"), [("train", 20), ("train[:7]", 7), ("train[:25%]", 5)])
def test_a_slice_of_a_split_is_a_limit(axolotl, split, rows):
    assert len(examples(axolotl(entry={"split": split}))) == rows


def test_alpaca_rows_get_axolotls_prompt_and_mask(axolotl, tokens):
    ask = " Write a response that appropriately completes the request.\n\n### Instruction:\n"
    task = "Below is an instruction that describes a task"
    given = f"{task}, paired with an input that provides further context.{ask}Say it\n\n### Input:\nblue dog"
    path = axolotl(TASKS, {"type": "alpaca"})
    assert examples(path) == [
        tokens(f"{given}\n\n### Response:\n", "blue dog<|im_end|>"),
        tokens(f"{task}.{ask}Say bird\n\n### Response:\n", "bird<|im_end|>"),
    ]
    assert all(trained for _, trained in examples(path, train_on_inputs=True)[0][1:])


def test_a_type_that_is_spelt_out_is_filled_in(axolotl, tokens):
    rows = [{"q": "red {input}", "more": "cat", "a": "dog"}, {"q": "red", "a": "bird", "system": "Be small"}]
    kind = {"field_instruction": "q", "field_input": "more", "field_output": "a", "system_prompt": "{Hi}"}
    kind |= {
        "system_format": "<{system}>",
        "format": "{instruction}|{input}:",
        "no_input_format": "{instruction}:",
    }
    assert examples(axolotl(rows, {"type": kind})) == [
        tokens("<{Hi}>red {input}|cat:", "dog<|im_end|>"),
        tokens("<Be small>red:", "bird<|im_end|>"),
    ]


def test_axolotls_chats_train_each_answer_and_its_end(axolotl, tokens):
    asked = "<|im_start|>user\nSay {}<|im_end|>\n<|im_start|>assistant\n"
    pieces = [asked.format("red"), "red<|im_end|>", "\n" + asked.format("cat"), "cat runs<|im_end|>"]
    entry = {"field_messages": "talk", "message_property_mappings": {"role": "who", "content": "says"}}
    entry |= {"roles": {"user": ["A"], "assistant": ["B"]}, "message_field_training": "good"}
    talk = chat("who", "says", user="A", assistant="B")
    rows = [{"talk": talk}, {"talk": [talk[0], talk[1] | {"good": False}, *talk[2:]]}]
    assert examples(axolotl(rows, entry)) == [tokens(*pieces), tokens("".join(pieces[:3]), pieces[3])]
    assert recipe_of(axolotl(entry={"roles_to_train": ["gpt", "human"]}))["train_on"] == "all"


def test_llama_factory_reads_only_the_named_columns_and_joins_by_a_line_break(factory, tokens):
    asked = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert examples(factory(template="qwen3_nothink")) == [
        tokens(asked.format("Say it\nblue dog"), "blue dog<|im_end|>"),
        tokens(asked.format("Say bird"), "bird<|im_end|>"),
    ]
    columns = {"prompt": "instruction", "response": "output", "system": "system"}
    assert examples(factory(entry={"columns": columns}, max_samples=1)) == [
        tokens("<|im_start|>system\nBe small<|im_end|>\n" + asked.format("Say it"), "blue dog<|im_end|>")
    ]


def test_sharegpt_tags_and_mask_history(factory, tokens):
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "A", "assistant_tag": "B"}
    entry = {"formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags}
    path = factory([{"talk": chat("who", "says", user="A", assistant="B")}], entry, template="default")
    pieces = [
        "Human: Say red<|im_end|>\nAssistant:",
        "red<|im_end|>",
        "\nHuman: Say cat<|im_end|>\nAssistant:",
    ]
    assert examples(path) == [tokens(*pieces, "cat runs<|im_end|>")]
    assert examples(path, mask_history=True) == [tokens("".join(pieces), "cat runs<|im_end|>")]


def test_a_named_template_is_written_only_where_it_is_not_the_models_own(axolotl, capsys):
    assert recipe_of(axolotl(chat_template="chatml"))["template"] is None
    assert recipe_of(axolotl(chat_template="llama3"))["template"] is None
    assert "needs the token <|eot_id|>" in capsys.readouterr().err
    marks = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    job = new_job(make_recipe(read_settings(axolotl(chat_template="llama3", tokens=marks), {})))
    text = job.tokenizer.apply_chat_template(chat()[:1], tokenize=False, add_generation_prompt=True)
    assert text == "{0}user{1}\n\nSay red{2}{0}assistant{1}\n\n".format(*marks)


def test_layers_are_found_by_their_rules(axolotl, factory):
    def targets(**keys):
        return recipe_of(axolotl(adapter="lora", lora_r=2, lora_alpha=4, **keys))["lora"]["targets"]

    assert sorted(targets()) == ["q_proj", "v_proj"]
    assert targets(lora_target_linear=True) is None
    assert targets(lora_target_modules=r"model.language_model.layers.\d+.mlp.(up|down)_proj") == [
        "up_proj",
        "down_proj",
    ]
    assert targets(lora_target_modules=r".*1.mlp.up_proj") == ["model.layers.1.mlp.up_proj"]
    assert len(targets(lora_target_linear=True, lora_target_modules=["embed_tokens"])) == 8
    frozen = ["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"]
    assert recipe_of(axolotl(unfrozen_parameters=["model.layers.1."]))["freeze"] == frozen
    assert recipe_of(factory(finetuning_type="freeze", freeze_trainable_layers=1))["freeze"] == frozen


def test_stages_and_their_keys(axolotl, factory):
    rows = [{"instruction": "Say red", "good": "red", "bad": "blue", "ok": True}]
    pairs = {"ranking": True, "columns": {"prompt": "instruction", "chosen": "good", "rejected": "bad"}}
    path = factory(rows, pairs, stage="dpo", pref_loss="simpo", simpo_gamma=1)
    assert picked(recipe_of(path), "method beta simpo_gamma") == ["simpo", 0.1, 1]
    assert len(examples(path, stage="rm")) == 1
    assert picked(recipe_of(factory(stage="pt")), "method join_documents batch_size") == ["text", True, 8]
    rows = [{"question": "Say red", "completion": "red", "label": False}]
    path = axolotl(rows, {"type": "chatml.intel"}, rl="kto", rl_beta=0.5, kto_undesirable_weight=2)
    assert picked(recipe_of(path), "method beta undesirable_weight") == ["kto", 0.5, 2]


def test_spelt_out_preferences_are_joined_without_the_template(axolotl, tokens):
    rows = [{"q": "red", "chosen": "cat", "rejected": "dog", "system": "Be small"}]
    rows.append(rows[0] | {"system": ""})
    for frame, prompts in ((None, ["red", "red"]), ("{system}[{prompt}]", ["Be small[red]", "[red]"])):
        path = axolotl(rows, {"type": {"field_prompt": "q", "prompt_format": frame}}, rl="dpo")
        assert examples(path) == [tokens(prompt, "cat<|im_end|>") for prompt in prompts]
    path = axolotl(
        [{"prompt": "red:", "completion": "cat", "label": True}], {"type": {"field_label": "label"}}, rl="kto"
    )
    assert examples(path) == [tokens("red:", "cat<|im_end|>")]


def test_an_entrys_template_wins_but_the_tokenizers_is_the_configs(axolotl):
    jinja = "{% for message in messages %}{{ message.content }}{% endfor %}"
    assert (
        recipe_of(axolotl(entry={"chat_template": "chatml"}, chat_template_jinja=jinja))["template"] is None
    )
    assert recipe_of(axolotl(entry={"chat_template": "tokenizer_default"}, chat_template="alpaca"))[
        "template"
    ]


@pytest.mark.parametrize("keys", [{"resize_vocab": True}, {"add_tokens": "<a>"}])
def test_a_resized_vocabulary_trains_in_full_beside_the_adapter(factory, keys):
    assert recipe_of(factory(**keys))["lora"]["train"] == ["embed_tokens", "lm_head"]
    assert recipe_of(factory(**keys, additional_target="norm"))["lora"]["train"] == ["norm"]


def test_a_models_own_balancing_loss_is_kept(axolotl, tiny):
    model = tiny(output_router_logits=True, router_aux_loss_coef=0.02)
    assert recipe_of(axolotl(base_model=str(model)))["balancing_loss"] == 0.02


def test_an_offline_tracker_does_not_go_online(axolotl, monkeypatch):
    path = axolotl(wandb_project="mine", wandb_mode="offline")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    with pytest.raises(SettingError, match="WANDB_MODE=offline"):
        recipe_of(path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert recipe_of(path)["trackers"] == ["wandb"]
    assert recipe_of(axolotl(wandb_log_model="end"))["log_model"] is None


def test_the_first_of_several_evaluation_sets_stops_a_run(axolotl, tmp_path):
    sets = [{"path": str(tmp_path / "rows.jsonl"), "type": "chat_template"}] * 2
    assert recipe_of(axolotl(test_datasets=sets, early_stopping_patience=1))["eval"]["best"] == "rows/loss"


@pytest.mark.slow
def test_a_plan_counts_a_batch_on_each_named_gpu(axolotl, capsys):
    assert tunery.plan(path := axolotl(), on="4xH100")["steps"] == 5
    capsys.readouterr()
    assert main(["plan", str(path), "--on", "4xH100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 5


def test_a_stray_key_does_not_make_a_trl_command_llama_factorys():
    with pytest.raises(SettingError, match=r"^--lora_rank is unknown[^\n]*$"):
        read_settings(
            None, {"model_name_or_path": "m", "dataset_name": "d", "use_peft": True, "lora_rank": 8}
        )


def test_swapped_data_keeps_the_configs_type_if_it_has_its_columns(axolotl, tmp_path):
    path = axolotl(TASKS, {"type": "alpaca", "path": "someone/else", "split": "train[:10%]"})
    assert recipe_of(path, data=str(tmp_path / "rows.jsonl"))["data"][0]["format"]["completion"] == "{output}"
    other = recipe_of(path, data=str(write_jsonl(tmp_path / "other.jsonl", chat_rows(2))))
    assert "format" not in other["data"][0] and not other["bare_prompts"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"neftune_noise_alpha": 5}, "^neftune_noise_alpha would change the result"),
        ({"lora_rank": 8}, "^lora_rank is unknown, so it may change the result. docs"),
        ({"sequence_length": 8, "lora_dropuot": 1}, "Did you mean lora_dropout"),
        ({"special_tokens": {"sep_token": "x"}}, "special_tokens.sep_token is unknown"),
        ({"special_tokens": {"bos_token": "<s>"}}, "special_tokens.bos_token <s> would change"),
        ({"optimizer": "muon"}, "^optimizer muon is not supported"),
        ({"micro_batch_size": "two"}, "^micro_batch_size: 'two' should be a number"),
        ({"num_epochs": 1, "num_train_epochs": 2}, "are one setting"),
        ({"plugins": ["a.SpectrumPlugin"]}, "SpectrumPlugin would change"),
        ({"rl": "simpo"}, "cpo_alpha, which defaults to 1"),
        ({"deepspeed": {"optimizer": {"type": "Lamb"}}}, "deepspeed's optimizer"),
        ({"entry": {"train_on_eos": "last"}}, r"^datasets\[0\].train_on_eos would change"),
        ({"entry": {"roles_to_train": ["user"]}}, "roles_to_train would change"),
        ({"entry": {"type": "jeopardy"}}, "type jeopardy is not supported"),
        ({"entry": {"split": "train[5:9]"}}, "split would change"),
        ({"entry": {"type": "alpaca"}}, "rows.jsonl:1: 'instruction' is missing"),
    ],
)
def test_axolotl_keys_are_refused_by_name(axolotl, keys, message):
    with pytest.raises(TuneryError, match=message) as refused:
        examples(axolotl(**keys))
    assert "leave it out" not in str(refused.value).lower()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"use_galore": True}, "^use_galore would change the result"),
        ({"finetuning_type": "freeze", "freeze_vision_tower": False}, "freeze with trainable vision"),
        ({"stage": "ppo"}, "^stage ppo is not supported"),
        ({"stage": "dpo"}, "mine.ranking must be true"),
        ({"dataset": "mien"}, "has no entry 'mien'. Did you mean mine"),
        ({"dataset_dir": "nowhere"}, "Give its folder as --dataset_dir"),
        ({"entry": {"num_samples": 3}}, "dataset_info.json: mine.num_samples would change"),
        ({"entry": {"columns": {"promt": "q"}}}, "Did you mean columns.prompt"),
        ({"template": "vicuna"}, "'vicuna' is not the model's own"),
    ],
)
def test_llama_factory_keys_are_refused_by_name(factory, keys, message):
    with pytest.raises(SettingError, match=message):
        recipe_of(factory(**keys))


def test_a_refused_key_can_be_taken_back_and_speed_keys_are_noted(axolotl, capsys):
    path = axolotl(qat={"group_size": 32}, flash_attention=True, load_in_8bit=True, never_heard_of=None)
    assert main(["inspect", str(path), "--qat", "null"]) == 0
    said = capsys.readouterr().err
    assert (
        "Ignoring flash_attention: " in said
        and "Ignoring never_heard_of" in said
        and "load_in_8bit: " in said
    )


@pytest.mark.parametrize(("name", "ours"), [("finetuning_type", "lora, freeze"), ("lora_rank", "lora")])
def test_a_stray_key_is_explained(name, ours):
    with pytest.raises(SettingError, match=f"LLaMA-Factory's, which tunery calls: {ours}\\."):
        read_settings(None, {"model": "m", name: 8})


def test_a_stream_is_read_as_far_as_the_steps_need(axolotl, tmp_path):
    rows = write_jsonl(tmp_path / "texts.jsonl", [{"body": f"red cat {i} runs " * 4} for i in range(600)])
    stream = [{"path": str(rows), "text_column": "body"}]
    recipe = recipe_of(axolotl(datasets=None, pretraining_dataset=stream, max_steps=3, sequence_len=32))
    assert recipe["method"] == "text" and recipe["data"][0]["limit"] < 20


@pytest.mark.slow
def test_python_trains_a_config_and_the_run_keeps_how_rows_are_read(factory, tmp_path):
    tags = {"role_tag": "who", "content_tag": "says"}
    path = factory([{"conversations": chat("who", "says")}], {"formatting": "sharegpt", "tags": tags})
    run = tunery.train(
        path, add_tokens="<a>", max_steps=1, out=tmp_path / "run", lora={"rank": 2}, batch_size=1
    )
    assert picked(run.recipe["lora"], "rank alpha") == [2, 4]
    assert tunery.evaluate(run, data=tmp_path / "data" / "mine.json", max_new_tokens=1)
