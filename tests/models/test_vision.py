"""Images in training and sampling, against the stock model and its processor."""

from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from cases import CASES
from cases.images import PAIRS, case
from harness import EXACT, Rig, assert_agree, flat, losses
from transformers import AutoModelForImageTextToText
from transformers.modeling_outputs import BaseModelOutputWithPooling
from vision_models import OLDER, VISION, image_rows, stock_messages, stock_processor

import tunery
from tunery.core.errors import ModelError, SettingError
from tunery.core.images import image_ids, images_in
from tunery.models.backends import PADDED
from tunery.models.batch import distinct_tokens, shared_length
from tunery.models.loading import lora as lora_module
from tunery.models.loading.senses import other_senses, projectors
from tunery.models.networks.frozen import Reference
from tunery.models.vision.cache import Encoded, TowerCache
from tunery.models.vision.features import Features
from tunery.run.learner.vision import image_costs
from tunery.sampling.sampler import sample


def stock_inputs(rig, row):
    processor = stock_processor(rig.job.recipe.model)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(stock_messages(row), **options)


def stock_logprobs(rig, row, answer):
    """Of `answer`, by the model on its own processor's tensors."""
    inputs, answer = dict(stock_inputs(rig, row)), torch.tensor(answer).long()[None]
    for name in {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
        more = answer if name == "input_ids" else torch.full_like(answer, name == "attention_mask")
        inputs[name] = torch.cat([inputs[name], more], 1)
    with rig.network.taking(PADDED):
        logits = rig.network.model(**inputs, use_cache=False).logits[0, -answer.shape[1] - 1 : -1]
    rig.network.trunk.rope_deltas = None
    return logits.log_softmax(-1).gather(1, answer.T)[:, 0]


def count_tower_passes(network, monkeypatch):
    passes, tower = [], type(network.trunk.vision_model)
    forward = tower.forward
    monkeypatch.setattr(
        tower, "forward", lambda *args, **kwargs: passes.append(1) or forward(*args, **kwargs)
    )
    return passes


@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("tower", [False, True], ids=["frozen", "trained"])
def test_the_gradient_is_the_stock_models_on_its_processors_tensors(family, tower, tiny, tmp_path):
    rig = Rig(**case(family, shuffle=False, train_vision=tower)(tiny, tmp_path))
    assert rig.network.sharing and not rig.network.refused
    assert (rig.network.vision.features.cache is None) == tower
    found = rig.gradient(micro_batch_tokens=10**6)
    answers = [part.ids[part.weights > 0] for example in rig.examples for part in example.parts]
    logprobs = [stock_logprobs(rig, row, answer) for row, answer in zip(image_rows(6), answers, strict=True)]
    assert not torch.allclose(logprobs[0], logprobs[1], atol=1e-4)  # they differ only in their picture
    loss = -torch.cat(logprobs).mean()
    gradients = torch.autograd.grad(loss, list(rig.weights.parameters.values()), materialize_grads=True)
    assert_agree(found, (loss.item(), flat(gradients)))


@pytest.mark.slow
@pytest.mark.parametrize("family", VISION)
@pytest.mark.parametrize("engine", ["tree", "padded", "gpu_code"])
def test_the_sampler_gives_the_stock_models_probabilities(family, engine, tiny, tmp_path, request):
    if engine == "gpu_code":
        request.getfixturevalue("gpu_code")
    settings = CASES["grpo"](tiny, tmp_path) | case(family)(tiny, tmp_path)
    rig = Rig(**settings, packing=engine != "padded")
    assert bool(rig.network.decoder) == (engine == "gpu_code" and not rig.network.vision.two_way)
    prompts = [example.prompt for example in rig.job.sets["train"][next(iter(rig.job.sets["train"]))]]
    special = rig.job.tokenizer.all_special_ids
    found = sample(
        rig.network, prompts * 2, max_new_tokens=4, stop_ids=special, temperature=1, seeds=range(12)
    )
    for row, answer in zip(image_rows(6) * 2, found, strict=True):
        kept = len(answer.ids) - answer.stopped  # the stock model cannot read a placeholder without an image
        with torch.no_grad():
            expected = stock_logprobs(rig, row, answer.ids[:kept]) if kept else []
        assert answer.logprobs[:kept] == pytest.approx([float(x) for x in expected], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", OLDER)
def test_older_families_train_and_sample_as_their_stock_models(family, tiny, tmp_path, request, monkeypatch):
    monkeypatch.setitem(VISION, family, OLDER[family])
    test_the_gradient_is_the_stock_models_on_its_processors_tensors(family, False, tiny, tmp_path)
    test_the_sampler_gives_the_stock_models_probabilities(family, "tree", tiny, tmp_path, request)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3_vl", "qwen3_vl"])
def test_the_reference_reads_cached_images_without_the_projectors_adapter(family, tiny, tmp_path):
    adapted, plain = (Rig(**case(family, PAIRS, lora=lora)(tiny, tmp_path)) for lora in (True, None))
    for name, master in adapted.weights.masters.items():
        master.data.add_(0.3 * ("modules_to_save" in name))
    adapted.weights.refresh()
    adapted.gradient()  # fills the cache
    reference = Reference(adapted.network, adapted.job.base, adapted.job.tokenizer)
    found = reference.logprobs(adapted.network, adapted.network.lay_out(adapted.examples))
    expected = plain.network.predict(plain.network.lay_out(plain.examples)).logprobs()
    assert torch.allclose(found, expected, atol=1e-5)


def test_a_placeholder_that_the_policy_drew_is_no_image(tiny, tmp_path):
    rig = Rig(**case("qwen3_vl", shuffle=False)(tiny, tmp_path))
    (part,) = rig.examples[0].parts
    ids = np.r_[part.ids[:-2], rig.job.config.image_token_id, part.ids[-1]].astype(np.int32)
    rig.examples = [replace(rig.examples[0], parts=(replace(part, ids=ids),)), rig.examples[1]]
    packed = rig.gradient()
    with rig.network.taking(PADDED):
        assert_agree(packed, rig.gradient())


def test_rows_share_up_to_the_first_image_that_differs_even_if_the_keys_start_alike():
    text = np.arange(5, 11, dtype=np.int32)
    first, same, other, alike = (np.r_[text, image_ids(key, 4), text] for key in (7, 7, 2**40, 8))
    assert [shared_length(first, row) for row in (same, other, alike)] == [16, 6, 6]
    assert distinct_tokens([first, same, other]) == 26


def test_a_frozen_tower_sees_each_image_once_for_policy_and_reference_and_all_steps(
    tiny, tmp_path, monkeypatch
):
    rig = Rig(**case("smolvlm", PAIRS)(tiny, tmp_path))
    passes = count_tower_passes(rig.network, monkeypatch)
    for _ in range(2):
        rig.gradient(micro_batch_tokens=1)
    assert len(passes) == 4  # of five images, the guard has seen one


def test_a_tower_that_trains_sees_a_pairs_image_once(tiny, tmp_path, monkeypatch):
    rig = Rig(**case("smolvlm", PAIRS[:1] * 6, train_vision=True, share_prefixes=False)(tiny, tmp_path))
    passes = count_tower_passes(rig.network, monkeypatch)
    rig.gradient(micro_batch_tokens=10**6)
    assert len(passes) == 2  # the reference has a tower of its own


def test_the_cache_keeps_its_bound_and_its_first_images():
    cache, entry = TowerCache(1000), Encoded([("", torch.zeros(25))], torch.zeros(0))
    for key in range(30):
        cache.put(key, entry)
    assert [key for key in range(30) if cache.get(key)] == [0, 1, 2, 3, 4, 5, 6, 28, 29]


def test_a_cache_without_room_changes_no_bit(tiny, tmp_path):
    rig = Rig(**case("qwen3_vl")(tiny, tmp_path))
    cached = [rig.gradient() for _ in range(2)][1]
    rig.network.vision.features.cache = TowerCache(0)
    assert torch.equal(rig.gradient()[1], cached[1])


@pytest.mark.parametrize(
    ("family", "lora", "tower"),
    [
        ("smolvlm", False, False),
        ("qwen3_vl", True, False),
        ("gemma3_vl", True, False),
        ("gemma4_vl", True, True),
    ],
)
def test_the_projector_learns_and_the_tower_only_if_asked(family, lora, tower, tiny, tmp_path):
    settings = case(family, lora=lora, train_vision=tower)(tiny, tmp_path)
    run = tunery.train(**EXACT, **settings, steps=2, batch_size=3, lr=1e-2, out=tmp_path / "run")
    before, after = (
        AutoModelForImageTextToText.from_pretrained(path) for path in (settings["model"], run.model)
    )
    old = before.state_dict()
    changed = {name for name, weight in after.state_dict().items() if not torch.equal(weight, old[name])}
    in_senses = {name for name in changed if name.startswith(tuple(other_senses(after)))}
    in_projectors = {name for name in changed if name.startswith(tuple(projectors(after)))}
    assert all(any(name.startswith(layer) for name in changed) for layer in projectors(after))
    assert in_projectors and changed > in_senses and (in_senses > in_projectors) == tower


def test_the_plan_counts_the_towers_cache_or_else_its_activations(tiny, tmp_path):
    settings = case("smolvlm")(tiny, tmp_path)
    frozen, trained = (Rig(**settings, train_vision=tower) for tower in (False, True))
    frozen.gradient()
    costs, cache = image_costs(frozen.job), frozen.network.vision.features.cache
    (image,) = images_in(frozen.job.first_image)
    assert 4 * costs.cached * len(image.places) == cache.get(image.key).calls[0][1].nbytes
    assert 0 < cache.room < frozen.executor.plan.room
    assert trained.executor.plan.layer_bytes > frozen.executor.plan.layer_bytes


def test_the_cache_keeps_rows_apart_that_a_projector_of_zeros_makes_alike(tiny, tmp_path):
    rig = Rig(**case("gemma3_vl", from_scratch=True)(tiny, tmp_path))
    assert not rig.network.trunk.multi_modal_projector.mm_input_projection_weight.any()
    cached = rig.gradient()
    rig.network.vision.features.cache = None
    assert_agree(cached, rig.gradient())


@pytest.mark.parametrize("scale", [1, 2])
def test_the_cache_follows_hundreds_of_reordered_rows_in_bf16_and_no_other_change(scale):
    class Body(torch.nn.ModuleDict):
        def get_image_features(self, pixels, return_dict):
            return BaseModelOutputWithPooling(pooler_output=self.connector(pixels).flip(1) * scale)

    body = Body({"text_model": torch.nn.Identity(), "connector": torch.nn.Linear(4, 8)}).bfloat16()
    image = {"pixels": torch.randn(1, 700, 4).bfloat16()}
    device = SimpleNamespace(torch=torch.device("cpu"), dtype=torch.bfloat16, put=lambda tensor: tensor)
    features = Features(body, device, SimpleNamespace(inputs=lambda _: image), 1e6, TowerCache(1e6))
    expected = body.get_image_features(**image, return_dict=True).pooler_output
    assert torch.equal(features.of([0]).pooler_output, expected)
    assert (features.cache is not None) == (scale == 1)


def test_image_layers_that_are_asked_to_train_and_cannot_are_named(tiny, tmp_path, capsys):
    settings = case("qwen3_vl")(tiny, tmp_path)
    with pytest.raises(SettingError, match="train_vision: the adapter has no layer"):
        Rig(**settings, lora={"targets": ["q_proj"]}, train_vision=True)
    with pytest.raises(SettingError, match=r"unfreeze: 'visual\.blocks' is in the vision encoder"):
        Rig(**settings, freeze=["visual.blocks"], unfreeze={2: ["visual.blocks"]})
    Rig(**settings, lora={"targets": ["q_proj", "qkv"], "train": ["norm1"]})
    said = " ".join(capsys.readouterr().err.split())
    assert "'qkv' does nothing" in said and "'norm1' does nothing" in said and "'q_proj'" not in said
    assert "The projector does not train" in said


@pytest.mark.slow
@pytest.mark.parametrize("tower", [False, True])
def test_an_adapter_that_learned_images_goes_on_under_the_same_targets(tower, tiny, tmp_path):
    settings = case("qwen3_vl", lora={"targets": ["all-linear"]}, train_vision=tower)(tiny, tmp_path)
    run = tunery.train(**EXACT, **settings, steps=1, out=tmp_path / "run")
    assert Rig(**settings | {"model": str(run.checkpoint("last"))}).job.base.continued


@pytest.mark.slow
def test_a_merge_that_loses_the_projectors_update_is_not_published(tiny, tmp_path, monkeypatch):
    settings, merge = case("smolvlm", lora={"rank": 2})(tiny, tmp_path), lora_module.merge_adapter

    def forgetful(base, adapter):
        before = deepcopy(base.model.connector)
        model = merge(base, adapter)
        model.model.connector = before
        return model

    monkeypatch.setattr(lora_module, "merge_adapter", forgetful)
    with pytest.raises(ModelError, match="unlike what was trained"):
        tunery.train(**EXACT, **settings, steps=1, lr=1e-2, out=tmp_path / "run")


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_text_run_that_gave_the_image_layers_moments_resumes(lora, job, tiny, tmp_path, monkeypatch):
    settings = job | {"model": str(tiny("smolvlm")), "lora": lora}
    with monkeypatch.context() as earlier:  # as releases did that did not know SmolVLM's layers
        earlier.setattr("tunery.models.loading.senses.other_senses", lambda _: {})
        whole = tunery.train(**settings | {"out": tmp_path / "whole"}, steps=2)
        run = tunery.train(**settings, steps=1)
    assert losses(tunery.resume(run.path, steps=2)) == pytest.approx(losses(whole))
