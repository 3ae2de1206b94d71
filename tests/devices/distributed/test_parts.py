"""Checkpoints in parts. Three processes leave the last with fewer rows, and of some tensors with none."""

import errno
import json
import os
import shutil
import signal
import threading
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import losses, stop_at
from published_models import read, save_published
from teams import launch, resume, train
from tiny_models import chat_rows, labelled_rows, write_jsonl
from transformers import AutoModelForCausalLM

import tunery
from tunery.cli.main import main
from tunery.core.errors import ModelError, StorageError
from tunery.devices.team import Team
from tunery.run.folder.async_save import BackgroundSaves
from tunery.storage import part_writer, weights
from tunery.storage.folder import record_of
from tunery.storage.part_writer import PartWriter
from tunery.tracking.base import Job, Tracker
from tunery.tracking.relay import Relay

pytestmark = pytest.mark.slow

KINDS = ("qwen3_moe", "deepseek_v3", "gemma3")
"""Experts that are stacked in memory, weights that are only carried, and names that change."""
EVERY_STEP = {"save": {"every": 1, "keep": "all"}}


def paged(work, team, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.models.weights.paging._FEWEST_BYTES", 1)
        return work(team, **settings)


def behind(team, copying, **settings):
    """The second process writes nothing until the next step's passes are over, and it is at its optimizer."""
    from tunery.loop.update import AdamW

    go, apply, seen = threading.Semaphore(0), AdamW._apply, []
    header = part_writer.write_header

    def late(file, *arguments, **metadata):
        if team.rank == 1 and "step-1" in file.name and "/state/" in file.name:
            assert go.acquire(timeout=60)
        return header(file, *arguments, **metadata)

    def applying(*arguments):
        seen.append(list(tunery.Run(settings["out"]).checkpoints))
        if len(seen) == 2:
            team.gather(None)  # all have looked
            threading.Timer(0.5, go.release).start()
        apply(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(part_writer, "write_header", late)
        patch.setattr(AdamW, "_apply", applying)
        patch.setattr(BackgroundSaves, "_has_room_on_the_host", lambda *_: copying)
        return train(team, **settings), seen[1]


def failing(team, at, **settings):
    """The last process's disk is full when it writes these steps."""
    write, said = PartWriter._write, []

    def full(self, file, tensors):
        if team.rank == 2 and any(f".step-{step}." in file.name for step in at):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(self, file, tensors)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PartWriter, "_write", full)
        patch.setattr("tunery.run.trainer.warn", said.append)
        return train(team, **settings), said


def terminate_after(number):
    return lambda step: os.kill(os.getpid(), signal.SIGTERM) if step.number == number else None


def uploading(team, to, **settings):
    class Keeper(Tracker):
        id = "1"
        __init__ = metrics = samples = close = lambda *_: None

        def model(self, model):
            shutil.copytree(model.path, to / ("model" if model.final else str(model.step)))

    def opened(_, folder, *__):
        return [Relay("keeper", Keeper, Job(folder, "run", {}, "checkpoint"), 0)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tunery.run.trainer.open_trackers", opened)
        return train(team, **settings)


def joined_wrongly(team, **settings):
    def reversed_rows(tensor, chunks=weights.chunks):
        return chunks(tensor.flip(0))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(weights, "chunks", reversed_rows)
        return train(team, **settings)


def read_only(team, **settings):
    def refuse(_):
        raise StorageError("Cannot write") from OSError(errno.EROFS, "Read-only file system")

    with pytest.MonkeyPatch.context() as patch:
        if team.rank == 1:
            patch.setattr("tunery.run.folder.async_save.workspace", refuse)
        return train(team, **settings)


@pytest.fixture(scope="module")
def recipes(tiny, folder):
    data = str(write_jsonl(folder / "chats.jsonl", chat_rows(7)))
    plain = {"model": str(tiny()), "data": data, "batch_size": 3, "lr": 1e-3, "steps": 3, "dropout": 0.0}
    labelled = str(write_jsonl(folder / "labels.jsonl", labelled_rows(12)))
    return {
        "plain": plain | {"eval": {"data": data}} | EVERY_STEP,
        "lora": plain | {"lora": {"rank": 2}, "new_tokens": ["<new>"]} | EVERY_STEP,
        "classifier": plain | {"model": str(tiny("bert")), "data": labelled} | EVERY_STEP,
    } | {
        kind: plain | {"model": str(save_published(folder / "models" / kind, kind))} | EVERY_STEP
        for kind in KINDS
    }


@pytest.fixture(scope="module")
def alone(recipes, folder):
    return {name: train(Team(), **keys, out=folder / f"alone-{name}") for name, keys in recipes.items()}


@pytest.fixture(scope="module")
def together(recipes, folder):
    plain, works = recipes["plain"], {}

    def add(key, work, *arguments, **settings):
        works[key] = partial(work, *arguments, **{"shard": True, "out": folder / key} | settings)

    for name, keys in recipes.items():
        add(name, paged, train, **keys)
    add("stopped", train, **recipes["qwen3_moe"], callbacks=[stop_at(1)])
    works["resumed"] = partial(resume, folder=folder / "stopped", shard=True)
    for copying in (False, True):
        add(f"behind-{copying}", behind, copying=copying, **plain)
    best = {"eval": {"data": plain["data"], "every": 1, "best": "loss", "goal": "max"}, "steps": 4}
    add("best", train, **plain | best | {"save": {"every": 1, "keep": 1}})
    add("failed once", failing, at=[2], **plain)
    add("best failed", failing, at=[1], **plain | best | {"save": {"keep": 1}})
    add("full", failing, at=[2, 3], **plain | {"save": {"every": 1, "keep": 1}})
    add("terminated", train, **plain, callbacks=[terminate_after(2)])
    add("uploaded", uploading, to=folder / "uploads", **recipes["qwen3_moe"])
    add("wrong", joined_wrongly, **plain | {"steps": 1})
    add("wrong best", joined_wrongly, **plain | best | {"steps": 2})
    add("read-only", read_only, **plain)
    return {key: found[0] for key, found in launch(3, works).items()}


def assert_same_model(found, expected, tolerance=2e-4):
    torch.testing.assert_close(read(found), read(expected), rtol=0, atol=tolerance)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def hidden(run):
    return [path for path in run.rglob(".*") if path.name != ".lock"]


def test_each_process_writes_its_share_as_safetensors(together, alone):
    run = together["plain"]
    assert (record_of(run)["format"], record_of(alone["plain"])["format"]) == (2, 1)
    assert {path.suffix for path in run.checkpoint().glob("*/*")} == {".json", ".safetensors"}
    whole = (run.model / "model.safetensors").stat().st_size
    for name, copies in {"weights": 1, "state": 2}.items():
        sizes = [path.stat().st_size for path in run.checkpoint().glob(f"{name}/part-*")]
        assert sizes == pytest.approx([copies * whole / 3] * 3, rel=0.25)
    assert not list(run.checkpoint().glob("*.safetensors")) and not hidden(run.path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_pytorchs_own_reader_opens_the_parts(together):
    run = together["plain"]
    found = {name: torch.empty_like(weight) for name, weight in read(run.model).items()}
    dcp.load(found, storage_reader=dcp.HuggingFaceStorageReader(str(run.checkpoint() / "weights")))
    torch.testing.assert_close(found, read(run.model), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["plain", "lora", "classifier", *KINDS])
def test_the_model_is_one_processs_and_a_fork_goes_on_in_one(together, alone, name, tmp_path):
    run, expected = together[name], alone[name]
    fork = tunery.resume(run, checkpoint=1, out=tmp_path / "fork")
    assert losses(fork) == pytest.approx(losses(expected), rel=1e-4)
    for found in (run, fork):
        assert_same_model(found.model, expected.model, 2e-3)
        assert names(found.model) == names(expected.model)
        assert (found.model / "config.json").read_text() == (expected.model / "config.json").read_text()


def test_an_adapter_stays_one_that_peft_loads(together, alone):
    found, expected = (runs["lora"].checkpoint() for runs in (together, alone))
    assert names(found) == names(expected)
    assert list(found.glob("state/part-*"))


def test_a_resumed_mixture_of_experts_is_the_unbroken_one_bit_for_bit(together):
    files = [together[name].model / "model.safetensors" for name in ("resumed", "qwen3_moe")]
    assert files[0].read_bytes() == files[1].read_bytes()


def test_a_run_of_three_processes_goes_on_with_two(together, alone, tmp_path):
    works = {}
    for shard in (False, True):
        copy = shutil.copytree(together["plain"].path, tmp_path / str(shard))
        shutil.rmtree(copy / "checkpoints/step-3")
        works[shard] = partial(resume, folder=copy, shard=shard)
    for run, _ in launch(2, works).values():
        assert_same_model(run.model, alone["plain"].model)


@pytest.mark.parametrize("copying", [False, True])
def test_training_goes_on_during_a_save_and_does_not_change_what_is_saved(together, copying):
    run, whole_by_then = together[f"behind-{copying}"]
    assert whole_by_then == []
    found, expected = (one.checkpoint(1) for one in (run, together["plain"]))
    for part in expected.glob("*/part-*"):
        assert part.read_bytes() == (found / part.relative_to(expected)).read_bytes()


def test_the_best_is_kept_and_published(together):
    assert list(together["best"].checkpoints) == [1, 4]
    exported = tunery.export(together["plain"], together["best"].path.with_name("first"), checkpoint=1)
    assert_same_model(together["best"].model, exported, 0)


def test_a_failed_write_is_reported_and_a_later_step_takes_its_place(together):
    run, said = together["failed once"]
    assert list(run.checkpoints) == [1, 3] and not hidden(run.path)
    assert "Step 2 could not be saved" in said[0] and "the disk is full" in said[0]
    assert_same_model(run.model, together["plain"].model, 0)


def test_a_step_that_could_not_be_saved_is_not_the_best(together):
    run, said = together["best failed"]
    assert "Step 1 was the best so far" in said[1]
    assert run.checkpoint("best").name == "step-2"


def test_a_second_failure_ends_the_run_and_the_last_whole_checkpoint_stays(together, folder):
    assert isinstance(together["full"], StorageError) and "the disk is full" in str(together["full"])
    assert list(tunery.Run(folder / "full").checkpoints) == [1] and not hidden(folder / "full")


def test_a_signal_waits_for_the_save(together, folder):
    assert together["terminated"].code == 143
    assert list(tunery.Run(folder / "terminated").checkpoints) == [1, 2]


def test_trackers_get_ordinary_models(together, folder):
    assert names(folder / "uploads") == ["1", "2", "3", "model"]
    assert names(folder / "uploads/3") == names(together["uploaded"].model)
    assert_same_model(folder / "uploads/3", together["uploaded"].model, 0)


@pytest.mark.parametrize("name", ["wrong", "wrong best"])
def test_a_model_that_is_put_together_wrongly_is_not_published(together, folder, name):
    assert isinstance(together[name], ModelError) and "unlike what was trained" in str(together[name])
    assert not (folder / name / "model").exists()


def test_a_process_that_cannot_write_is_refused_before_the_first_step(together, folder):
    assert "process 1 cannot: [Errno 30] Read-only" in str(together["read-only"])
    assert not losses(tunery.Run(folder / "read-only"))


@pytest.mark.parametrize(("name", "format"), [("plain", "hf"), ("lora", "hf"), ("lora", "adapter")])
def test_exports_are_those_of_one_process(together, alone, name, format, tmp_path, monkeypatch):
    monkeypatch.setattr("tunery.models.weights.paging._FEWEST_BYTES", 1)
    options = {"format": format, "checkpoint": 2, "dtype": "bf16" if format == "hf" else None}
    found = tunery.export(together[name], tmp_path / "found", **options)
    expected = tunery.export(alone[name], tmp_path / "expected", **options)
    assert names(found) == names(expected)
    assert_same_model(found, expected, 1e-2)
    assert names(tmp_path) == ["expected", "found"]


def test_a_large_model_is_put_together_in_several_files(together, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_LARGEST_FILE", 40_000)
    exported = tunery.export(together["qwen3_moe"], tmp_path / "export")
    assert len(list(exported.glob("model-*-of-*.safetensors"))) > 1
    models = (AutoModelForCausalLM.from_pretrained(one) for one in (exported, together["qwen3_moe"].model))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_every_command_takes_a_checkpoint_in_parts(together, alone, recipes, tmp_path):
    data, results = recipes["plain"]["data"], []
    for run in (together["plain"], alone["plain"]):
        step, out = str(run.checkpoint(2)), tmp_path / run.path.name
        assert main(["chat", step, "--prompt", "red", "--max-new-tokens", "2"]) == 0
        assert main(["predict", step, "--data", data, "--to", f"{out}.jsonl", "--max-new-tokens", "2"]) == 0
        (scored,) = tunery.evaluate(run, checkpoint=2, to=tmp_path / "scores")
        later = train(Team(), **recipes["lora"] | {"model": step, "steps": 1}, out=out)
        results.append([*scored["metrics"].values(), *losses(later)])
    assert results[0] == pytest.approx(results[1], rel=1e-4)


DAMAGE = {"missing": os.remove, "cut": lambda file: os.truncate(file, file.stat().st_size - 9)}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize("file", ["weights/part-00001.safetensors", "state/parts.json"])
def test_a_checkpoint_that_lacks_a_part_is_set_aside(together, how, file, tmp_path, capsys):
    run = tunery.Run(shutil.copytree(together["plain"].path, tmp_path / "run"))
    DAMAGE[how](run.checkpoint(3) / file)
    assert run.checkpoint("last").name == ("step-3" if file.startswith("state") else "step-2")
    assert_same_model(tunery.resume(run).model, together["plain"].model)
    assert file in capsys.readouterr().err.replace("\n", "")
    assert (run.path / "checkpoints/damaged-1-step-3").is_dir()


@pytest.mark.parametrize("file", ["weights/part-00002.safetensors", "state/part-00000.safetensors"])
def test_a_part_of_another_step_is_noticed(together, file, tmp_path):
    run = tunery.Run(shutil.copytree(together["plain"].path, tmp_path / "run"))
    shutil.copyfile(run.checkpoint(2) / file, run.checkpoint(3) / file)
    with pytest.raises(StorageError, match=f"{file} is damaged, or belongs to another"):
        tunery.resume(run, steps=4)


def test_weights_in_parts_need_no_training_state(together, tmp_path):
    run = tunery.Run(shutil.copytree(together["plain"].path, tmp_path / "run"))
    shutil.rmtree(run.checkpoint(3) / "state")
    assert_same_model(tunery.export(run, tmp_path / "export"), run.model, 0)
    index = run.checkpoint(3) / "weights/parts.json"
    (index.parent / json.loads(index.read_text())["files"][0]).unlink()
    assert run.checkpoint("last").name == "step-2"
