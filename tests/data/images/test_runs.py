"""What a run with images leaves, and what reads it again."""

import contextlib
import re

import numpy as np
import pytest
import torch
import transformers
from vision_models import image_rows, picture, stock_messages, stock_processor, write_image_rows

import tunery
from tunery.commands.chat import Conversation
from tunery.core.errors import ModelError
from tunery.core.images import images_in
from tunery.report.page import write_report
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


@pytest.fixture
def settings(job, tiny, tmp_path):
    data = write_image_rows(tmp_path / "rows.jsonl", image_rows(6))
    return job | {"model": str(tiny("smolvlm")), "data": str(data), "steps": 1, "max_new_tokens": 4}


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_run_stands_without_its_images_and_its_model_runs_in_the_pipeline(settings, tmp_path, capsys, lora):
    run = tunery.train(**settings, image_size=16, lora=lora, system="Sing", eval={"data": settings["data"]})
    picture(9).save(tmp_path / "0.png")
    (tmp_path / "1.png").unlink()
    tunery.resume(run.path, steps=2)
    assert "or an image that it names, has changed" in capsys.readouterr().err
    assert tunery.evaluate(run.path)[0]["metrics"]
    (tmp_path / "new").mkdir()
    new = write_image_rows(tmp_path / "new/rows.jsonl", image_rows(9)[7:])
    assert tunery.evaluate(run.path, data=str(new), metrics=["exact_match"])[0]["metrics"]
    for folder in (run.path / "tokenizer", run.checkpoint("last"), run.model):
        assert stock_processor(folder).image_processor.size["longest_edge"] == 16

    page = write_report([run.path], tmp_path / "report.html").read_text()
    assert len(set(re.findall(r'<img src="(data:image/jpeg[^"]+)', page))) > 1

    chat = Conversation(str(run.path), None, 0.0, {}, [str(tmp_path / "0.png")])
    said = chat.reply("Say <image> red")
    assert len(images_in(np.array(chat._prompt({"role": "user", "content": "And?"})))) == 1
    tunery.export(run.path, to=tmp_path / "export")
    answer = transformers.pipeline("image-text-to-text", model=tmp_path / "export", dtype=torch.float32)
    messages = stock_messages({"prompt": "Say <image> red", "images": [9]})
    (found,) = answer(text=messages, max_new_tokens=4, return_full_text=False)
    assert found["generated_text"].strip() == said

    if lora:
        tunery.export(run.path, to=tmp_path / "adapter", format="adapter")
    card = (tmp_path / ("adapter" if lora else "export") / "README.md").read_text()
    code = card.partition("```python\n")[2].partition("```")[0]
    with contextlib.chdir(tmp_path):
        exec(code.replace("picture.png", "0.png"), {})
    with pytest.raises(ModelError, match="no projector"):
        tunery.export(run.path, to=tmp_path / "model.gguf")


@pytest.mark.slow
def test_a_reward_gets_the_pictures(settings):
    seen = set()

    def shapes(prompts, completions, images):
        seen.update(
            (text.count("<image>"), tuple(i.size for i in own))
            for text, own in zip(prompts, images, strict=True)
        )
        return list(map(len, completions))

    tunery.train(**settings | {"batch_size": 12}, rewards=[shapes], rollout={"group": 2})
    assert {(0, ()), (1, ((32, 32),)), (2, ((32, 16), (16, 24)))} <= seen


def test_a_live_processor_brings_its_images(settings):
    processor = stock_processor(settings["model"])
    processor.image_processor.do_image_splitting = False
    (store,) = new_job(make_recipe(settings | {"tokenizer": processor})).stores["train"].values()
    assert (store[0].prompt < 0).sum() == 4
