"""A streamed data set is read as far as the steps need."""

import itertools
from collections import Counter

import pytest
from tiny_models import WORDS

from tunery.cli import handlers
from tunery.cli.main import _parser
from tunery.core.errors import SettingError
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


def job_of(line):
    words = ["train", *line.split()]
    return new_job(make_recipe(handlers._settings(_parser(words).parse_args(words))))


@pytest.fixture
def endless(monkeypatch):
    """Stands in for the hub, with splits that never end. Gives the furthest row read of each."""
    datasets, furthest = pytest.importorskip("datasets"), Counter()

    def rows(name, split):
        for n in itertools.count(1):
            furthest[split] = max(furthest[split], n)
            text = f"{WORDS[n % 11]} {n}"
            yield {"text": text} if name == "web/text" else {"prompt": "Say", "completion": text * (n % 2)}

    class Stream(datasets.IterableDataset):
        features = None

        def __init__(self, *where):
            self.where = where

        def with_format(self, _):
            return rows(*self.where)

    def load(name, config, revision, streaming):
        assert streaming, "all of it would be downloaded"
        splits = ["train"] if config == "lone" else ["train", "validation", "test"]
        return datasets.IterableDatasetDict({split: Stream(name, split) for split in splits})

    monkeypatch.setattr(datasets, "load_dataset", load)
    return furthest


@pytest.fixture
def clm(tiny):
    return f"--model_name_or_path {tiny()} --dataset_name web/text --do_train --block_size 64 --streaming"


@pytest.mark.parametrize("config", ["en", "lone"])
def test_raw_text_is_read_until_it_fills_the_steps(clm, config, endless, capsys):
    job = job_of(f"{clm} --dataset_config_name {config} --max_steps 10 --do_eval")
    assert 80 <= len(job.sets["train"]["web/text"]) <= 96
    assert endless["train"] == job.recipe.data[0].limit > 256
    assert endless["validation"] == (1000 if config == "en" else 0) and job.sets["eval"]
    assert ("first 1,000 rows" in capsys.readouterr().err) == (config == "en")


@pytest.mark.parametrize(("flags", "steps"), [("", 2), ("", 30), ("--packing --max_length 64", 8)])
def test_rows_that_are_dropped_or_packed_are_made_up_for(tiny, flags, steps, endless):
    line = f"--model_name_or_path {tiny()} --dataset_name web/chats --dataset_streaming --max_steps {steps}"
    job = job_of(f"{line} {flags} --eval_strategy steps --max_eval_samples 7")
    assert len(job.sets["train"]["web/chats"]) >= steps * job.recipe.batch_size
    assert endless["train"] <= max(256, 2.2 * steps * job.recipe.batch_size) and endless["test"] == 7


def test_a_stream_needs_a_bound(clm, endless, capsys):
    with pytest.raises(SettingError, match="Give --max_steps or --max_train_samples"):
        job_of(clm)
    assert not endless
    for flags in ("--max_train_samples 300", "--max_train_samples 300 --max_steps 999", "--data.limit 300"):
        job_of(f"{clm} {flags}")
        assert endless["train"] == 300
    assert "the steps repeat some" in capsys.readouterr().err
