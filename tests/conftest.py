import gc
import os
from pathlib import Path

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models lose time to threads

collect_ignore = ["cluster"]  # left to `make test-cluster`

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data that sits beside the checkout."""
    if not SHARED.is_dir():
        pytest.skip("needs the real data in ../shared/data")
    return SHARED


@pytest.fixture
def hub_datasets(shared, tmp_path_factory, monkeypatch):
    """The real data under its hub ids, in this process and in those that it starts."""
    from hub_stand_in import environment, standing_in

    datasets, scratch = pytest.importorskip("datasets"), tmp_path_factory.mktemp("hub")
    monkeypatch.setattr(datasets, "load_dataset", standing_in(datasets.load_dataset, scratch))
    for name, value in environment(scratch).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """A run collects garbage twice. Walking the imported libraries would take longer than a tiny run does."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TUNERY_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def gpu_code(monkeypatch):
    from gpu_code import run_gpu_code

    run_gpu_code(monkeypatch)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny("llama")` is the folder of a small random model with its tokenizer."""
    from tiny_models import save_tiny
    from vision_models import VISION, save_vision

    folders = {}

    def folder(family="llama", **config):
        key = (family, repr(config))
        if key not in folders:
            save = save_vision if family in VISION else save_tiny
            folders[key] = save(tmp_path_factory.mktemp(family), family, **config)
        return folders[key]

    return folder


@pytest.fixture
def job(tiny, tmp_path):
    """The settings of a small run."""
    from harness import EXACT
    from tiny_models import chat_rows, write_jsonl

    data = write_jsonl(tmp_path / "chats.jsonl", chat_rows(12))
    return {
        **EXACT,
        "model": str(tiny()),
        "data": str(data),
        "out": str(tmp_path / "run"),
        "batch_size": 4,
        "lr": 1e-3,
        "schedule": "constant",
    }


@pytest.fixture
def no_weights(monkeypatch):
    """Fails the test if any model's weights are loaded."""
    monkeypatch.setattr(
        "transformers.PreTrainedModel.from_pretrained", lambda *_, **__: pytest.fail("weights were loaded")
    )
