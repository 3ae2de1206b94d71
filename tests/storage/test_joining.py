"""Weights that went through parts are, in every family, the file that `save_pretrained` writes."""

import psutil
import pytest
import torch
import torch.distributed as dist
from published_models import CONFIGS, save_published
from transformers import AutoModelForCausalLM

from tunery.models.loading.locating import ModelRef
from tunery.models.loading.pretrained import load_model, load_tokenizer, outline_of
from tunery.models.weights.paging import paging
from tunery.storage.models import (
    carried_weights,
    copy_model,
    own_weights,
    save_model,
    saving_model,
    stream_model,
)
from tunery.storage.part_writer import PartWriter
from tunery.storage.weights import conversions_of

pytestmark = pytest.mark.slow


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if psutil.MACOS else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", CONFIGS)
def test_parts_are_joined_and_loaded_to_the_same_bytes(kind, group, tmp_path, monkeypatch):
    ref = ModelRef(str(save_published(tmp_path / "base", kind)))
    model, tokenizer = load_model(ref, AutoModelForCausalLM), load_tokenizer(ref)
    save_model(model, tokenizer, tmp_path / "plain")
    with saving_model(model, tokenizer, tmp_path / "parts", None, None, in_parts=True) as stage:
        tensors = {f"weights/{name}": w for name, w in (own_weights(model) | carried_weights(model)).items()}
        PartWriter(stage, group, conversions_of(model), lambda: None, copying=False).save(tensors)

    copy_model(tmp_path / "parts", tmp_path / "joined", outline_of(AutoModelForCausalLM, model.config, False))
    monkeypatch.setattr("tunery.models.weights.paging._FEWEST_BYTES", 1)
    with paging(tmp_path / "loaded"):
        loaded = load_model(ModelRef(str(tmp_path / "parts")), AutoModelForCausalLM)
        assert not loaded.get_input_embeddings().weight.untyped_storage().resizable()  # it is mapped
        stream_model(loaded, tokenizer, tmp_path / "loaded")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    files = [tmp_path / name / "model.safetensors" for name in ("plain", "joined", "loaded")]
    assert len({file.read_bytes() for file in files}) == 1
