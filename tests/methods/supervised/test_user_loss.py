import math
import sys

import pytest
import torch
from cases.own_loss import scored_rows
from cases.preferences import pair_rows
from harness import EXACT, Rig, assert_agree, flat, losses, stop_at
from tiny_models import write_jsonl, write_prose
from transformers import AutoModelForCausalLM

import tunery
from tunery.core.errors import SettingError, TrainingError, TuneryError
from tunery.methods.supervised.sft import CrossEntropy
from tunery.run.job import new_job
from tunery.settings.loading import make_recipe


def test_the_function_gets_one_example_and_is_weighted_summed_and_divided(tiny):
    def chat(answer, weight):
        return [
            {"role": "user", "content": "cat"},
            {"role": "assistant", "content": answer, "weight": weight},
        ]

    def loss(logprobs, reference_logprobs, score, power=2):
        return score * (logprobs - reference_logprobs) ** power - logprobs / len(logprobs)

    rows = [
        {"messages": chat("red dog", 0.5) + chat("sings", 2), "score": 3},
        {"messages": chat("blue", 1), "score": 1, "power": 4},
    ]
    rig = Rig(model=str(tiny()), data=rows, loss=loss, shuffle=False, device="cpu")
    policy, reference = (AutoModelForCausalLM.from_pretrained(tiny()) for _ in range(2))
    with torch.no_grad():
        for ours, theirs in zip(rig.network.parameters(), policy.parameters(), strict=True):
            theirs.copy_(ours.add_(torch.randn_like(ours) / 50))
    total = count = 0
    for example, arguments in zip(rig.examples, [(3,), (1, 4)], strict=True):
        (part,) = example.parts
        ids, weights = torch.tensor(part.ids).long(), torch.tensor(part.weights[1:])
        now, before = (
            model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[weights > 0, 0]
            for model in (policy, reference)
        )
        total, count = total + loss(now, before, *arguments) @ weights[weights > 0], count + weights.sum()
    gradient = flat(torch.autograd.grad(total / count, list(policy.parameters())))
    assert_agree(rig.gradient(), ((total / count).item(), gradient))


@pytest.mark.parametrize(("family", "method"), [("gpt2", "text"), ("bert", "mlm"), ("t5", "sft")])
def test_twice_the_cross_entropy_gives_twice_the_gradient(tiny, tmp_path, family, method):
    data = scored_rows(3) if method == "sft" else str(write_prose(tmp_path / "a.txt", 3))
    rig = Rig(model=str(tiny(family)), data=data, loss=lambda logprobs, **columns: logprobs.mul_(-2))
    loss, gradient = rig.gradient()
    rig.objective = CrossEntropy()
    assert rig.job.recipe.method == method
    assert_agree((loss / 2, gradient / 2), rig.gradient())


def test_the_reference_has_no_dropout(tiny):
    seen = []

    def loss(logprobs, reference_logprobs):
        seen.append(reference_logprobs)
        return -logprobs

    rig = Rig(model=str(tiny("gpt2")), data=scored_rows(1), loss=loss, lora={"rank": 2}, dropout=0.5)
    assert rig.gradient()[0] != rig.gradient()[0]
    assert torch.equal(*seen[-2:])


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (
            lambda x: -x.mean(),
            r"returned the shape \[\] for \d+ tokens, on example 1 of rows.*no sum or mean",
        ),
        (lambda x: -x[1:], "returned the shape"),
        (lambda x: None, "returned None.*Return a float tensor"),
        (lambda x: -x.detach(), "has no gradient"),
        (lambda x: x.round(), "has no gradient"),
        (lambda x: x.log(), "returned nan at a log-probability of -10"),
        (lambda x: torch.where(x > 0, x.sqrt(), -x), "has the gradient nan"),
        (lambda x: x.exp().mul_(2), "cannot be differentiated"),
        (
            lambda x, scor: -x,
            "takes 'scor', and example 1 of rows has no such.*'reference_logprobs'.*'score'",
        ),
        (lambda x, rare: -x, "takes 'rare', and example 70 of rows"),
        (lambda x, score: -x * (1 / (score - 1)), "raised ZeroDivisionError.*score=1"),
        (lambda x: sys.exit(3), "raised SystemExit"),
        (lambda: 0, "as its first argument"),
        (torch.nn.Identity, "is a class"),
        ("missing.py:focal", "loss: cannot load missing.py"),
    ],
)
def test_a_faulty_loss_is_refused_before_weights_load(job, tmp_path, no_weights, loss, words):
    rows = [row | {"rare": None if number == 69 else 1} for number, row in enumerate(scored_rows(70))]
    with pytest.raises(TuneryError, match=words):
        tunery.train(**job | {"data": write_jsonl(tmp_path / "rows.jsonl", rows), "loss": loss})


def test_constants_for_some_rows_are_no_fault_and_its_columns_are_not_called_unused(tiny, capsys):
    rows = [row | {"weight": int(number == 3)} for number, row in enumerate(scored_rows(4))]
    rig = Rig(model=str(tiny()), data=rows, loss=lambda x, weight: -x if weight else torch.zeros(len(x)))
    assert_agree(rig.gradient(micro_batch_tokens=1), rig.gradient(micro_batch_tokens=10**6))
    said = capsys.readouterr().err
    assert "'weight'" not in said and "not used: 'score'" in said


@pytest.mark.parametrize(
    ("broken", "words"),
    [(lambda x: x * math.inf, "returned -inf"), (lambda x: (x - x.detach()).sqrt(), "has the gradient inf")],
)
def test_a_loss_that_breaks_later_is_named_and_the_finished_steps_are_saved(job, broken, words):
    done = []
    with pytest.raises(TrainingError, match=f"The loss lambda {words}"):
        tunery.train(**job, loss=lambda x: broken(x) if done else -x, callbacks=[done.append])
    assert list(tunery.Run(job["out"]).checkpoints) == [1]


@pytest.mark.parametrize("method", [None, "orpo", "reward"])
def test_other_methods_refuse_it_by_name(tiny, method):
    recipe = make_recipe({"model": str(tiny()), "data": pair_rows(2), "method": method, "loss": torch.neg})
    with pytest.raises(SettingError, match=f"loss: {method or 'dpo'} has a loss of its own"):
        new_job(recipe)


def test_a_live_loss_must_be_passed_to_a_resume_and_evaluation_needs_none(job):
    def twice(logprobs):
        return -2 * logprobs

    run = tunery.train(**job, loss=twice, callbacks=[stop_at(1)])
    assert tunery.evaluate(run, data=job["data"], **EXACT)[0]["metrics"]["chats/loss"] < losses(run)[0] / 1.9
    with pytest.raises(SettingError, match=r"<live twice>.*Pass it to tunery.resume"):
        tunery.resume(run)
    last = tunery.resume(run, loss=twice).metrics[-1]
    assert (last["step"], last["loss"]) == (3, pytest.approx(2 * last["cross_entropy"]))


@pytest.mark.slow
def test_a_live_loss_reaches_other_processes(job, tmp_path):
    power = 3
    job |= {"loss": lambda logprobs: (-logprobs) ** power, "device": "cpu"}
    alone, together = (tunery.train(**job | {"out": tmp_path / str(n)}, devices=n) for n in (1, 2))
    assert losses(together) == pytest.approx(losses(alone), rel=1e-4)
