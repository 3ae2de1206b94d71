import pytest
from harness import EXACT
from tiny_models import chat_rows, write_jsonl


@pytest.fixture
def job(tiny, tmp_path):
    """The settings of a small run."""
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
