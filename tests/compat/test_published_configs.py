"""The configs that Axolotl and LLaMA-Factory ship, with tiny models and data in place of theirs."""

import json

import pytest
from tiny_models import WORDS, chat_rows, write_jsonl
from vision_models import image_rows, save_vision, write_image_rows

import tunery
from tunery.cli.main import main
from tunery.compat.reading import read_settings
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe

pytestmark = pytest.mark.slow
SMALL = "--steps 1 --batch-size 2 --precision fp32 --device cpu --max-new-tokens 2 --eval.samples 0"


def said(role, text):
    return {"role": role, "content": text}


def rows_for(name):
    """Rows with the columns of the config's own data set."""
    for i, row in enumerate(chat_rows(8)):
        asked, answer, other = row["prompt"], row["completion"], WORDS[i] + "!"
        user, assistant = said("user", asked), said("assistant", answer)
        if "dpo" in name:
            yield {"conversation": [user], "chosen": assistant, "rejected": assistant | {"content": other}}
        elif "kto" in name:
            yield row | {"label": i % 2 == 0}
        elif "reward" in name:
            yield {"input": asked, "chosen": answer, "rejected": other}
        elif name.startswith(("gemma4", "qwen3.5-27b")):
            yield {"conversations": [{"from": "human", "value": asked}, {"from": "gpt", "value": answer}]}
        elif "instruct" in name or not name.startswith("llama"):
            yield {"messages": [user, assistant]}
        else:
            yield {"instruction": asked, "input": other * (i % 2), "output": answer}


def swaps(config, tiny, folder):
    if "vision" not in config.stem and "vl" not in config.stem:
        model = tiny("llama", max_position_embeddings=2048)
        if config.parent.name == "llamafactory":  # its own data is small
            return f"--model_name_or_path {model} --max_samples 3"
        return f"--base_model {model} --data {write_jsonl(folder / 'rows.jsonl', rows_for(config.stem))}"
    save_vision(model := folder / f"{config.stem}-model", "qwen3_5_vl")
    chats = [
        {"images": row["images"], "messages": [said("user", row["prompt"]), said("assistant", "red")]}
        for row in image_rows(4)
    ]
    return f"--model {model} --data {write_image_rows(folder / 'images.jsonl', chats)}"


def test_each_trains_or_is_refused_for_what_tunery_lacks(shared, tiny, tmp_path, capsys):
    configs, refused = sorted((shared / "peers").glob("*/*.y*ml")), {}
    for config in configs:
        out = tmp_path / config.stem
        code = main(f"train {config} {swaps(config, tiny, tmp_path)} {SMALL} --output_dir {out}".split())
        printed = capsys.readouterr().err
        if code:
            refused[config.stem] = printed[printed.index("Error: ") :].removeprefix("Error: ")
        else:
            assert (tunery.Run(out).model / "config.json").is_file()
    assert len(configs) == 20
    assert {name: text.partition(" would change")[0] for name, text in refused.items()} == {
        "llama-3-3b-qat-fsdp2": "qat",
        "qwen3-reward-model": "center_rewards_coefficient",
    }


@pytest.mark.parametrize("config", ["axolotl/llama-3-lora-1b.yml", "llamafactory/qwen3_lora_sft.yaml"])
def test_the_trained_tokens_are_the_answer_tokenized_alone_and_its_end(config, shared, tiny):
    """That is both tools' rule, but that LLaMA-Factory also trains the line break after the end."""
    data = shared / "peers/llamafactory/data/alpaca_en_demo.json"
    flags = {"model": str(tiny("llama", max_position_embeddings=4096)), "max_length": 4096, "eval.holdout": 0}
    flags |= {"data": str(data), "data.limit": 50, "overwrite_output_dir": False}
    job = new_job(make_recipe(read_settings(shared / "peers" / config, flags)))
    (examples,) = job.sets["train"].values()
    assert len(examples) == 50
    for i, row in enumerate(json.loads(data.read_bytes())[:50]):
        (part,) = examples[i].parts
        assert part.ids[part.weights > 0].tolist() == job.tokenizer.encode(row["output"] + "<|im_end|>")
        prompt = job.tokenizer.decode(part.ids[part.weights == 0])
        if "axolotl" in config:
            given = f"### Input:\n{row['input']}\n\n" * bool(row["input"])
            assert prompt.endswith(f"### Instruction:\n{row['instruction']}\n\n{given}### Response:\n")
        else:
            asked = "\n".join(filter(None, (row["instruction"], row["input"])))
            assert prompt == f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n"
