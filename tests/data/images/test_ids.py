"""A row's ids and tensors are those of the model's own processor."""

import numpy as np
import pytest
import torch
import transformers
from vision_models import VISION, image_rows, picture, stock_messages, stock_processor, write_image_rows

from tunery.core.images import images_in
from tunery.data.images.processor import find_processor
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


def job_on(model, data, **settings):
    return new_job(make_recipe({"model": str(model), "data": str(data), **settings}))


@pytest.mark.parametrize("family", VISION)
def test_ids_and_pixels_are_the_stock_processors(tiny, tmp_path, family):
    rows = image_rows(5)
    job = job_on(tiny(family), write_image_rows(tmp_path / "rows.jsonl", rows))
    processor, (examples,) = stock_processor(tiny(family)), job.sets["train"].values()
    model = transformers.AutoModelForImageTextToText.from_pretrained(tiny(family))
    logits = []
    for row, example in zip(rows, examples, strict=True):
        stock = processor.apply_chat_template(
            stock_messages(row),
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        assert (
            np.where(example.prompt < 0, job.config.image_token_id, example.prompt).tolist()
            == stock.input_ids[0].tolist()
        )
        (part,) = example.parts
        assert job.tokenizer.decode(part.ids[part.weights > 0]) == row["completion"] + "<|im_end|>"
        keys = [key for key, _ in images_in(part.ids)]
        assert len(keys) == len(row["images"])
        job.album.prefetch(keys)
        if len(keys) == 1:
            inputs = job.album.inputs(keys[0])
            assert inputs.keys() == {name for name in stock if name.startswith(("pixel", "image"))}
            assert all(torch.equal(tensor, stock[name]) for name, tensor in inputs.items())
        logits.append(model(**stock).logits)
    assert not np.array_equal(examples[0].prompt, examples[1].prompt)
    assert (logits[0] - logits[1])[0, -1].abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, 24, 50])
@pytest.mark.parametrize("family", VISION)
def test_an_images_size_tells_its_tokens(tiny, tmp_path, family, size):
    job = job_on(tiny(family), write_image_rows(tmp_path / "rows.jsonl", image_rows(1)), image_size=size)
    processor = find_processor(job.tokenizer)
    for width, height in [
        (1, 1),
        (16, 16),
        (17, 16),
        *np.random.default_rng(0).integers(2, 90, (40, 2)).tolist(),
    ]:
        found = processor.stock(images=[[picture(0, (width, height))]], text=[processor.token])
        assert job.tokenizer.encode(processor.expansion(width, height)) == list(found.input_ids[0])
