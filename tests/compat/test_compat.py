"""Commands that were written for the transformers example scripts and for TRL."""

import dataclasses
import json

import pytest
import yaml
from tiny_models import chat_rows, labelled_rows, write_jsonl, write_prose
from transformers import AutoTokenizer

from tunery.cli import handlers as commands
from tunery.cli.main import _parser, main
from tunery.compat.table import DEFAULTS, FLAGS
from tunery.run.job import new_job
from tunery.settings.loading import as_plain, make_recipe


def settings_of(line):
    words = ["train", *(line.split() if isinstance(line, str) else line)]
    return commands._settings(_parser(words).parse_args(words))


def translated(line):
    return as_plain(make_recipe(settings_of(line)))


def picked(recipe, keys):
    return [recipe[key] for key in keys.split()]


@pytest.fixture
def glue(tiny, tmp_path):
    data = write_jsonl(tmp_path / "train.json", labelled_rows(9))
    return f"--model_name_or_path {tiny('bert')} --train_file {data} --do_train"


@pytest.fixture
def trl(tiny, tmp_path):
    return f"--model_name_or_path {tiny()} --dataset_name {write_jsonl(tmp_path / 'a.jsonl', chat_rows(40))}"


@pytest.fixture
def hub(monkeypatch):
    """Stands in for the hub's data sets: a test fills it, by name and configuration."""
    datasets, held = pytest.importorskip("datasets"), {}

    def load(name, config=None, **_):
        return datasets.DatasetDict({k: datasets.Dataset.from_list(v) for k, v in held[name, config].items()})

    monkeypatch.setattr(datasets, "load_dataset", load)
    return held


def test_every_flag_of_the_installed_tools_is_in_the_table_with_its_default():
    trl, transformers = pytest.importorskip("trl"), pytest.importorskip("transformers")
    tools = {
        "examples": [transformers.Seq2SeqTrainingArguments],
        "trl": [trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig],
    }
    for script, classes in tools.items():
        theirs = {f.name: f.default for kind in classes for f in dataclasses.fields(kind) if f.init}
        assert theirs.keys() - FLAGS.keys() == set()
        ours = {name: value for name, value in DEFAULTS[script].items() if name in theirs}
        assert len(ours) > 10 and ours == {name: theirs[name] for name in ours}


def test_an_example_scripts_defaults_fill_what_is_unsaid(glue):
    recipe = translated(glue)
    keys = "method batch_size epochs lr schedule seed max_length precision trackers"
    assert picked(recipe, keys) == ["classify", 8, 3, 5e-5, "linear", 42, 128, "fp32", []]
    assert recipe["save"] == {"every": 500, "keep": "all"}


def test_no_hyperparameter_is_left_to_our_defaults(glue, trl):
    stated = {"lr", "schedule", "warmup", "batch_size", "epochs", "seed", "shuffle", "max_length"}
    stated |= {"optimizer", "weight_decay", "betas", "eps", "clip"}
    lines = {glue: (), trl: (), f"{glue} --method mlm": ["mask_rate"]}
    lines |= {f"{trl} --method {method}": ["beta"] for method in ("dpo", "kto", "orpo")}
    for line, more in lines.items():
        assert {*stated, *more} - settings_of(line).keys() == set(), line
    assert settings_of(f"{trl} --warmup_steps 9 --lr_scheduler_type constant")["warmup"] == 0


def test_trls_defaults_fill_what_is_unsaid(trl):
    recipe = translated(f"{trl} --use_peft")
    assert picked(recipe, "method lr max_length train_on precision") == ["sft", 2e-5, 1024, "answers", "auto"]
    lora = {"rank": 16, "alpha": 32, "dropout": 0.05, "targets": ["q_proj", "v_proj"], "train": []}
    assert recipe["lora"] == lora | {"dora": False, "rslora": False}
    for flag in ("dora", "rslora"):
        assert translated(f"{trl} --use_peft --use_{flag}")["lora"] == recipe["lora"] | {flag: True}


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--per_device_train_batch_size 3 --gradient_accumulation_steps=4 --devices 2", "batch_size", 24),
        ("--per-device-train-batch-size 3 --batch-size 5", "batch_size", 5),
        ("--max_steps 7 --num_train_epochs 2", "steps", 7),
        ("--max_steps -1 --num_train_epochs 2.5", "epochs", 2.5),
        ("--warmup_ratio 0.1", "warmup", 0.1),
        ("--warmup_steps 9 --lr_scheduler_type constant", "warmup", 0),
        ("--warmup_steps 9 --lr_scheduler_type constant_with_warmup", "warmup", 9),
        ("--adam_beta2 0.95", "betas", [0.9, 0.95]),
        ("--optim paged_adamw_8bit", "optimizer", "adamw8bit"),
        ("--fp16", "precision", "fp16"),
        ("--bf16 False", "precision", "fp32"),
        ("--no_completion_only_loss", "train_on", "all"),
        ("--report_to wandb comet_ml", "trackers", ["wandb"]),
        ("--report_to none --label_smoothing_factor 0.0 --use_dora false", "trackers", []),
        ("--warmup_r 0.2 --lr_scheduler_kwargs {}", "warmup", 0.2),
        ("--num_processes 4", "batch_size", 32),
        ("--do_train", "lr", 2e-5),  # the rows are TRL's kind
        ("--fsdp full_shard", "shard", True),
        ("--lora_r 4", "lora", None),
        ("--streaming", "lr", 2e-5),  # a file has an end
        ("--train_sampling_strategy sequential --shuffle_dataset", "shuffle", True),
        ("--max_length None", "max_length", 256),
        ("--save_steps 0.5 --num_train_epochs 2 --save_total_limit 1", "save", {"every": 5, "keep": 1}),
    ],
)
def test_their_flags_become_recipe_keys(trl, flags, key, value):
    assert translated(f"{trl} {flags}")[key] == value


def test_a_launchers_processes_multiply_the_batch_and_only_the_first_prints(trl, monkeypatch, capsys):
    place = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in place.items():
        monkeypatch.setenv(name, value)
    assert translated(trl)["batch_size"] == 32
    assert not capsys.readouterr().err


def test_a_packed_batch_holds_as_many_examples_as_trls(tiny, tmp_path, capsys):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    rows = [{"input_ids": [5] * (3 + number * 7 % 50)} for number in range(200)]
    blocks = len(trl.pack_dataset(datasets.Dataset.from_list(rows), 64, "bfd"))
    data = write_jsonl(tmp_path / "ids.jsonl", rows)
    recipe = translated(f"--model_name_or_path {tiny()} --dataset_name {data} --packing --max_length 64")
    assert (recipe["batch_size"], recipe["packing"]) == (round(8 * 200 / blocks), True)
    assert f"One holds {200 / blocks:.1f} examples" in capsys.readouterr().err


@pytest.mark.parametrize("completions", [True, False])
def test_plain_prompts_and_completions_get_trls_tokens(completions, trl, tiny, tmp_path):
    datasets, theirs = pytest.importorskip("datasets"), pytest.importorskip("trl")
    settings = theirs.SFTConfig(tmp_path, use_cpu=True, bf16=False, completion_only_loss=completions)
    rows = datasets.Dataset.from_list(chat_rows(40))
    wanted = theirs.SFTTrainer(str(tiny()), settings, train_dataset=rows).train_dataset
    [store] = (
        new_job(make_recipe(translated(f"{trl} --completion_only_loss {completions}"))).sets["train"].values()
    )
    for example, row in zip(store, wanted, strict=True):
        [part] = example.parts
        assert part.ids.tolist() == row["input_ids"]
        assert part.weights[1:].tolist() == [label != -100 for label in row["labels"][1:]]


def test_trl_trains_whole_chats_unless_told_not_to(tiny, tmp_path, capsys):
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "cat"}]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": turns}])
    line = f"--model_name_or_path {tiny()} --dataset_name {data}"
    assert translated(line)["train_on"] == "all" and "--assistant_only_loss" in capsys.readouterr().err
    assert translated(f"{line} --assistant_only_loss")["train_on"] == "answers"


@pytest.mark.parametrize(("family", "method"), [("gpt2", "text"), ("bert", "mlm")])
def test_language_modelling_scripts_hold_out_text_where_there_is_no_validation_set(
    family, method, tiny, tmp_path, hub
):
    line = f"--model_name_or_path {tiny(family)} --do_train --do_eval --load_best_model_at_end"
    recipe = translated(f"{line} --train_file {write_prose(tmp_path / 'a.txt', 9)}")
    assert (recipe["method"], recipe["eval"]["holdout"], recipe["eval"]["best"]) == (method, 0.05, "loss")
    rows = [{"text": "red cat"}]
    hub["one/text", None], hub["two/text", None] = {"train": rows}, {"train": rows, "validation": rows}
    alone, split = (translated(f"{line} --dataset_name {name}/text") for name in ("one", "two"))
    assert (alone["method"], alone["eval"]["holdout"], alone["eval"]["data"]) == (method, 0.05, {})
    assert (split["eval"]["holdout"], list(split["eval"]["data"])) == (0, ["validation"])


def test_rows_are_joined_into_blocks_as_run_clm_joins_them(tiny, tmp_path):
    texts = [f" red cat {number}\n" * (number % 3) for number in range(30)]
    data = write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    line = f"--model_name_or_path {tiny()} --train_file {data} --block_size 32 --do_train"
    (store,) = new_job(make_recipe(translated(line))).stores["train"].values()
    ids = [token for row in AutoTokenizer.from_pretrained(tiny())(texts).input_ids for token in row]
    blocks = [part.ids.tolist() for example in store for part in example.parts]
    assert blocks == [ids[start : start + 32] for start in range(0, len(ids), 32)]


def test_a_folders_validation_file_is_its_split(tiny, tmp_path):
    write_prose(tmp_path / "train.txt", 9)
    line = f"--model_name_or_path {tiny('gpt2')} --dataset_name {tmp_path} --do_train --do_eval"
    line += " --load_best_model_at_end --metric_for_best_model accuracy"
    assert picked(translated(line)["eval"], "holdout data best") == [0.05, {}, "token_accuracy"]
    write_prose(tmp_path / "valid.txt", 3)
    assert translated(line)["data"][0]["split"] == "train"  # and no other file that may lie there
    holdout, sets, best = picked(translated(line)["eval"], "holdout data best")
    assert (holdout, list(sets), best) == (0, ["validation"], "validation/token_accuracy")


@pytest.mark.parametrize(
    ("family", "positions", "stated", "length"),
    [("llama", 4096, 2048, 2048), ("llama", 4096, 8192, 1024), ("bert", 2048, 2048, 1024)],
)
def test_a_block_is_as_long_as_their_script_makes_it(family, positions, stated, length, tiny, tmp_path):
    model = tiny(family, max_position_embeddings=positions)
    AutoTokenizer.from_pretrained(model, model_max_length=stated).save_pretrained(tmp_path / "tokenizer")
    line = f"--model_name_or_path {model} --tokenizer_name {tmp_path / 'tokenizer'}"
    recipe = translated(f"{line} --train_file {write_prose(tmp_path / 'a.txt', 9)}")
    assert picked(recipe, "max_length append_eos") == [length, family == "bert"]


@pytest.mark.parametrize(
    ("column", "flags", "train_on"),
    [
        ("labels", "", "answers"),
        ("assistant_masks", "", "answers"),
        ("completion_mask", "", "all"),
        ("completion_mask", "--completion_only_loss", "answers"),
    ],
)
def test_ready_made_ids_keep_the_masks_that_trl_obeys(column, flags, train_on, tiny, tmp_path):
    data = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [1, 1], column: [1, 1]}])
    assert translated(f"--model_name_or_path {tiny()} --dataset_name {data} {flags}")["train_on"] == train_on


def test_a_models_own_balancing_loss_is_not_dropped_in_silence(trl, tiny):
    line = f"{trl} --model_name_or_path {tiny(router_aux_loss_coef=0.01)}"
    given = {"": 0.01, "--router_aux_loss_coef 0": 0, "--router_aux_loss_coef 2": 2, "--balancing-loss 3": 3}
    for flag, weight in given.items():
        assert translated(f"{line} {flag}").get("balancing_loss", 0) == weight


def test_a_recipe_key_that_trl_has_too_leaves_an_example_scripts_command_its_own(glue):
    assert picked(translated(f"{glue} --max-length 9"), "method lr max_length") == ["classify", 5e-5, 9]


@pytest.mark.parametrize(
    ("family", "flags", "row", "method", "columns"),
    [
        ("gpt2", "--do_train", "text category", "text", {"text": "text"}),
        ("gpt2", "--do_train", "text label", "text", {"text": "text"}),
        ("gpt2", "--do_train", "content path", "text", None),
        ("gpt2", "--do_train --max_seq_length 9", "text label", "classify", None),
        ("bert", "--do_train", "text source", "mlm", {"text": "text"}),
        ("bert", "--do_train", "a b label", "classify", {"text": "a", "text_pair": "b", "label": "label"}),
        (
            "t5",
            "--do_train",
            "id article highlights",
            "sft",
            {"prompt": "article", "completion": "highlights"},
        ),
        ("llama", "", "instruction output text", "sft", {"text": "text"}),
    ],
)
def test_a_table_is_read_as_their_script_reads_it(family, flags, row, method, columns, tiny, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(row.split(), "red")])
    recipe = translated(f"--model_name_or_path {tiny(family)} --dataset_name {data} {flags}")
    assert picked(recipe, "method columns") == [method, columns]


def test_a_training_file_is_never_its_own_test_split(trl, tiny, tmp_path, capsys):
    (tmp_path / "set").mkdir()
    write_jsonl(tmp_path / "set" / "train.jsonl", labelled_rows(9))
    for line in (trl, f"--model_name_or_path {tiny('bert')} --dataset_name {tmp_path / 'set'} --do_train"):
        assert translated(f"{line} --eval_strategy epoch")["eval"]["data"] == {}
        assert "nothing to evaluate on" in capsys.readouterr().err


def test_a_saved_data_set_is_evaluated_on_only_where_it_has_another_split(tiny, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"text": ["the red cat sleeps"] * 9})
    rows.save_to_disk(tmp_path / "whole")
    datasets.DatasetDict(train=rows, validation=rows, test=rows).save_to_disk(tmp_path / "split")
    line = f"--model_name_or_path {tiny('gpt2')} --eval_strategy epoch --dataset_name {tmp_path}"
    assert picked(translated(f"{line}/whole --do_train")["eval"], "holdout data") == [0.05, {}]
    assert translated(f"{line}/whole")["eval"]["data"] == {}
    assert list(translated(f"{line}/split --do_train")["eval"]["data"]) == ["validation"]
    assert list(translated(f"{line}/split")["eval"]["data"]) == ["test"]


def test_a_lone_split_is_not_its_own_evaluation_set(tiny, tmp_path):
    datasets = pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"sentence": ["red cat", "blue dog"] * 5, "label": [0, 1] * 5})
    datasets.DatasetDict(data=rows).save_to_disk(tmp_path / "lone")
    datasets.DatasetDict(train=rows, validation=rows).save_to_disk(tmp_path / "split")
    line = f"--model_name_or_path {tiny('bert')} --do_train --do_eval --dataset_name {tmp_path}"
    assert translated(f"{line}/lone")["eval"]["data"] == {}
    assert list(translated(f"{line}/split")["eval"]["data"]) == ["validation"]


def test_a_prompt_column_beside_a_chat_asks_for_no_bare_prompts(tiny, tmp_path):
    turns = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "cat"}]
    data = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "red", "messages": turns}])
    assert not translated(f"--model_name_or_path {tiny()} --dataset_name {data}")["bare_prompts"]


def test_line_by_line_keeps_the_lines_in_a_batch(tiny, tmp_path):
    (tmp_path / "a.txt").write_text("red cat\n" * 400)  # four tokens with their frame, so eight in an example
    line = f"--model_name_or_path {tiny('bert')} --train_file {tmp_path / 'a.txt'} --line_by_line"
    assert translated(f"{line} --max_seq_length 32 --per_device_train_batch_size 32")["batch_size"] == 4


def test_a_summarization_command_names_its_columns_and_prefix(tiny, tmp_path):
    data = write_jsonl(tmp_path / "a.json", [{"article": "red cat", "gist": "cat"}])
    line = f"--model_name_or_path {tiny('t5')} --do_train --train_file {data} --text_column article"
    recipe = translated([*line.split(), "--summary_column", "gist", "--source_prefix", "summarize: "])
    columns = {"prompt": "article", "completion": "gist"}
    assert picked(recipe, "method columns system max_new_tokens") == ["sft", columns, "summarize: ", 128]


def test_a_glue_task_comes_from_the_hub_with_its_validation_sets(tiny, tmp_path, hub, capsys):
    rows = [{"premise": f"red {n}", "hypothesis": "cat", "label": n % 3, "idx": n} for n in range(6)]
    splits = ("train", "validation_matched", "validation_mismatched")
    hub["nyu-mll/glue", "mnli"] = dict.fromkeys(splits, rows)
    line = f"train --model_name_or_path {tiny('bert')} --task_name MNLI --do_train --do_eval --max_steps 1"
    best = "--load_best_model_at_end --metric_for_best_model eval_matthews_correlation"
    assert main(f"{line} {best} --output_dir {tmp_path / 'run'}".split()) == 0
    said = capsys.readouterr().err
    assert "best: validation_matched/matthews" in said and "validation_mismatched/accuracy" in said


def test_the_printed_recipe_is_the_same_job_and_holds_no_token(glue, capsys):
    recipe = translated(f"{glue} --seed 1 --hub_token hf_secret --gradient_checkpointing --tf32 True")
    notices, _, printed = capsys.readouterr().err.partition("# The command as")
    assert as_plain(make_recipe(yaml.safe_load("#" + printed))) == recipe
    assert "\nseed: 1\n" in printed
    assert "Ignoring --gradient_checkpointing, --tf32" in notices and "hf_secret" not in notices + printed


def test_their_files_of_flags_are_read(tiny, tmp_path):
    data = str(write_jsonl(tmp_path / "a.jsonl", chat_rows(2)))
    flags = {"model_name_or_path": str(tiny()), "dataset_name": data, "learning_rate": 0.5, "seed": 1}
    (tmp_path / "args.json").write_text(json.dumps(flags))
    (tmp_path / "sft.yaml").write_text(yaml.safe_dump(flags) + "eval_strategy: no\n")
    for line in (f"{tmp_path / 'args.json'}", f"--config {tmp_path / 'sft.yaml'}"):
        assert picked(translated(f"{line} --seed 2"), "lr seed") == [0.5, 2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--label_smoothing_factor 0.1", "--label_smoothing_factor would change the result"),
        ("--use_bnb_nested_quant --deepspeed z.json", "give --shard"),
        ("--resume_from_checkpoint old", "tunery resume"),
        ("--lr_scheduler_type polynomial", "--lr_scheduler_type polynomial is not supported"),
        ("--optim adafactor", "--optim adafactor is not supported"),
        ("--task_name ner", "--task_name ner is not supported"),
        ("--remove_columns leak", "--text_column_names"),
        ("--shuffle_train_dataset --max_train_samples 9", "takes the first rows"),
        ("--remove_splits validation", "Name the splits to use"),
        ('--accelerator_config {"gradient_accumulation_kwargs":{"num_steps":4}}', "with num_steps"),
        ('--accelerator_config {"split_batches":true}', "split_batches would change"),
        ("--chat_template_path some/model", "--chat_template_path some/model is not a file"),
        ("--dataset_name b.csv", "Give one of them"),
        ("--doc_stride 128", "--doc_stride is unknown"),
        ("--lerning_rate 1", "Did you mean --learning_rate?"),
        ("--per_device_train_batch_size 0", "should be a whole number above 0"),
        ("--max_steps many", "--max_steps: 'many' should be a number"),
        ("--bf16 perhaps", "--bf16: 'perhaps' should be true or false"),
        ("--do_eval", "only evaluates"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(flags, message, capsys):
    assert main(f"train --model_name_or_path m --train_file a.csv {flags}".split()) == 2
    assert message in capsys.readouterr().err


def test_trls_preference_commands_get_their_own_defaults(tiny, tmp_path):
    rows = [row | {"label": True, "chosen": "red", "rejected": "blue"} for row in chat_rows(4)]
    line = f"--model_name_or_path {tiny()} --dataset_name {write_jsonl(tmp_path / 'a.jsonl', rows)}"
    keys = "method lr beta shuffle"
    assert picked(translated(f"{line} --desirable_weight 2"), keys) == ["kto", 1e-6, 0.1, False]
    assert picked(translated(f"{line} --method orpo --beta 0.2"), keys) == ["orpo", 1e-6, 0.2, True]
    assert picked(translated(f"{line} --loss_type simpo --cpo_alpha 0"), keys) == ["simpo", 1e-6, 0.1, True]
    assert translated(f"{line} --loss_type simpo --cpo_alpha 0")["simpo_gamma"] == 0.5
    assert translated(f"{line} --loss_type simpo --cpo_alpha 0 --simpo_gamma 0.7")["simpo_gamma"] == 0.7
    for flags in ("--loss_type simpo", "--loss_type sigmoid", "--method dpo --loss_type ipo"):
        assert main(f"train {line} {flags}".split()) == 2


def test_the_trainers_overwriting_and_resuming_are_ours(trl):
    line, keys = f"{trl} --output_dir run --overwrite_output_dir", "overwrite resume"
    assert picked(translated(line), keys) == [True, False]
    assert picked(translated(f"{line} --resume_from_checkpoint true"), keys) == [False, True]
    assert picked(translated(f"{line} --resume"), keys) == [False, True]


def test_a_cache_folder_whose_files_would_be_downloaded_again_is_named(glue, tmp_path, monkeypatch, capsys):
    translated(f"{glue} --cache_dir {tmp_path}")
    (tmp_path / "datasets--someone--corpus").mkdir()
    translated(f"{glue} --cache_dir {tmp_path}")
    assert capsys.readouterr().err.count("HF_HUB_CACHE") == 1
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    translated(f"{glue} --cache_dir {tmp_path}")
    assert "HF_HUB_CACHE" not in capsys.readouterr().err
