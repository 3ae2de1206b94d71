import psutil
import pytest
from harness import DEVICE, EXACT
from tiny_models import chat_rows, write_jsonl

from tunery.devices.accelerators import find_device_type


@pytest.fixture(autouse=True, scope="package")
def _several_devices():
    device_type = find_device_type(DEVICE)
    if device_type.backend is None or device_type.count() < 2:
        pytest.skip(f"needs two {DEVICE} devices")


@pytest.fixture(autouse=True)
def _on_loopback_and_nothing_left(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if psutil.MACOS else "lo")
    before = set(psutil.Process().children(recursive=True))
    yield
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.fixture
def job(tiny, tmp_path):
    """Seven rows: an epoch's last step has one example, fewer than there are processes."""
    data = str(write_jsonl(tmp_path / "chats.jsonl", chat_rows(7)))
    return {**EXACT, "model": str(tiny()), "data": data, "batch_size": 3, "lr": 1e-3, "steps": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNERY_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield tmp_path_factory.mktemp("runs")
