"""ORPO and SimPO."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from cases.preferences import pair_rows
from harness import Rig, assert_agree, flat
from transformers import AutoModelForCausalLM

from tunery.methods.preference import orpo
from tunery.settings.loading import make_recipe


def mean_logprobs(model, examples):
    """Of the chosen and of the rejected answers, by the stock model's own loss."""

    def one(part):
        ids = torch.tensor(part.ids).long()[None]
        return -model(input_ids=ids, labels=ids.masked_fill(torch.tensor(part.weights == 0), -100)).loss

    return [torch.stack([one(example.parts[side]) for example in examples]) for side in (0, 1)]


def trls_orpo(trainer, chosen, rejected):
    """TRL's imitation term also covers the prompt, and is a mean over the micro-batch."""
    terms = pytest.importorskip("trl.experimental.orpo").ORPOTrainer.odds_ratio_loss(
        trainer, chosen, rejected
    )
    return -chosen - terms[0]


def trls_simpo(trainer, chosen, rejected):
    return pytest.importorskip("trl.experimental.cpo").CPOTrainer.cpo_loss(trainer, chosen, rejected)[0]


@pytest.mark.parametrize(("method", "theirs"), [("orpo", trls_orpo), ("simpo", trls_simpo)])
def test_trls_loss_and_gradient_with_no_reference_loaded(tiny, monkeypatch, method, theirs):
    monkeypatch.setattr("tunery.models.networks.frozen.Reference.__init__", partial(pytest.fail, "loaded"))
    keys = {"beta": 1.5, "simpo_gamma": 0.8}
    rig = Rig(method=method, model=str(tiny()), data=pair_rows(6), device="cpu", **keys)
    cpu = SimpleNamespace(device="cpu")
    trainer = SimpleNamespace(accelerator=cpu, loss_type="simpo", alpha=0, label_smoothing=0, **keys)
    model = AutoModelForCausalLM.from_pretrained(tiny())
    loss = theirs(trainer, *mean_logprobs(model, rig.examples)).mean()
    assert_agree(rig.gradient(), (loss.item(), flat(torch.autograd.grad(loss, list(model.parameters())))))


def test_orpos_worked_value():
    """The odds are 1 and 1/4, and sigmoid(ln 4) is 4/5."""
    found = orpo.loss(0.1, torch.tensor(0.5).log(), torch.tensor(0.2).log())
    assert found.item() == pytest.approx(math.log(2) - 0.1 * math.log(4 / 5))


def test_orpo_stays_finite_on_answers_that_are_certain():
    both = torch.tensor([[0.0, -1.0, 0.0], [-1.0, 0.0, 0.0]], requires_grad=True)
    found = orpo.loss(0.1, *both)
    assert found.isfinite().all() and torch.autograd.grad(found.sum(), both)[0].isfinite().all()


def test_simpos_defaults_are_its_papers():
    recipe = make_recipe({"method": "simpo", "model": "any", "data": "any"})
    assert (recipe.beta, recipe.simpo_gamma) == (2, 1)


def test_simpos_worked_value(tiny):
    rig = Rig(method="simpo", model=str(tiny()), data=pair_rows(1), beta=2, simpo_gamma=1.5)
    batch = rig.network.lay_out(rig.examples)
    logprobs = torch.tensor([-1.0, -2.0], device=batch.weights.device)[batch.part_of_target]
    network = SimpleNamespace(predict=lambda batch: SimpleNamespace(logprobs=lambda: logprobs))
    (record,) = rig.objective.records(network, batch)
    assert record == pytest.approx({"loss": math.log(1 + math.exp(-0.5)), "margin": 2, "accuracy": 1})
