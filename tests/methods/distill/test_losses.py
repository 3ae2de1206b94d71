"""Both divergences against worked values, plain `transformers` and TRL."""

import math
from types import SimpleNamespace

import pytest
import torch
import transformers
from cases.distill import CASES, WIDER
from harness import Rig, assert_agree, flat
from torch.utils._python_dispatch import TorchDispatchMode

from tunery.core.types import Completion
from tunery.devices.accelerators import open_device
from tunery.models.kernels import divergence, head
from tunery.models.kernels.divergence import DivergenceHead
from tunery.models.kernels.head import Squash
from tunery.models.networks import predictions


def kl(first, second):
    first, second = first.log_softmax(-1), second.log_softmax(-1)
    return (first.exp() * (first - second)).sum(-1)


def fused(hidden, weight, teacher, reverse, squash=None, temperature=1.0):
    ours = DivergenceHead(open_device("cpu", "fp32"))
    return ours(hidden, weight, squash or Squash(), None, teacher.__getitem__, reverse, temperature)


def test_worked_values():
    """The student says (1/2, 1/2) and the teacher (9/10, 1/10); its third row only pads its head."""
    logits = torch.zeros(2, 2, requires_grad=True)
    teacher = torch.tensor([[9.0, 1.0, 50.0]] * 2).log()
    found = fused(logits, torch.eye(2), teacher, torch.tensor([False, True]))
    assert found.tolist() == pytest.approx([0.9 * math.log(1.8) + 0.1 * math.log(0.2), math.log(5 / 3)])
    found.sum().backward()
    slope = math.log(9) / 4
    assert logits.grad.flatten().tolist() == pytest.approx([-0.4, 0.4, -slope, slope])


@pytest.mark.parametrize("teacher_rows", [90, 100, 120])
@pytest.mark.parametrize("squash", [Squash(), Squash(0.5, 2.0)], ids=["plain", "capped"])
def test_chunks_that_are_kept_or_computed_again_give_autograds_gradient(monkeypatch, teacher_rows, squash):
    monkeypatch.setattr(divergence, "_CPU_CHUNK", 3200)
    monkeypatch.setattr(divergence, "_CPU_PIECE", 700)
    monkeypatch.setattr(head, "KEPT_CHUNKS", 2)
    torch.manual_seed(0)
    hidden, weight = torch.randn(110, 8, requires_grad=True), torch.randn(100, 8, requires_grad=True)
    teacher, reverse, weights = torch.randn(110, teacher_rows), torch.rand(110) < 0.5, torch.rand(110)
    shared = min(100, teacher_rows)
    own, theirs = squash(hidden @ weight.T)[:, :shared] / 2, teacher[:, :shared] / 2
    expected = torch.where(reverse, kl(own, theirs), kl(theirs, own))
    found = fused(hidden, weight, teacher, reverse, squash, 2.0)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x @ weights, [hidden, weight]) for x in (found, expected))
    )


def stock_logits(rig):
    """For each example: the two stock models' logits at its targets, and whether the student sampled it."""
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        for name in (rig.job.recipe.model, rig.job.recipe.teacher)
    )
    shared, found = min(student.config.vocab_size, teacher.config.vocab_size), []
    for example in rig.examples:
        (part,) = example.parts
        ids, trained = torch.tensor(part.ids[None, :-1]).long(), torch.tensor(part.weights[1:] > 0)
        own, theirs = (model(ids).logits[0, trained, :shared] for model in (student, teacher))
        found.append((own, theirs.detach(), isinstance(example.info, Completion)))
    return student, found


def loss_and_gradient(loss, student):
    return loss.item(), flat(torch.autograd.grad(loss, list(student.parameters())))


PAIRS = {
    "capped student, padded further": (("gemma", WIDER), ("llama", {})),
    "recurrent teacher": (("llama", {}), ("mamba", {})),
    "student with a biased head": (("llama", {"model_type": "phi"}), ("gemma", WIDER)),
    "teacher with scaled logits": (
        ("gpt2", {}),
        ("llama", {"model_type": "granite", "logits_scaling": 0.25}),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS)
def test_a_mixed_step_is_that_of_the_stock_models(pair, tiny, tmp_path, monkeypatch):
    import tiny_models

    def model(family, config):
        config = dict(config)
        if kind := config.pop("model_type", None):
            monkeypatch.setitem(tiny_models.FAMILIES, family := kind, (kind, tiny_models.DECODER))
        return str(tiny(family, **config))

    monkeypatch.setattr(predictions, "CHUNK_LOGITS", 4000)
    models = dict(zip(("model", "teacher"), (model(*each) for each in PAIRS[pair]), strict=True))
    rig = Rig(**CASES["distill-mixed-lora"](tiny, tmp_path) | models | {"lora": None, "max_new_tokens": 30})
    student, logits = stock_logits(rig)
    assert {sampled for *_, sampled in logits} == {False, True}
    each = torch.cat([kl(own, theirs) if sampled else kl(theirs, own) for own, theirs, sampled in logits])
    assert_agree(rig.gradient(), loss_and_gradient(each.mean(), student))
    for record, (own, theirs, _) in zip(
        rig.executor.map(rig.objective.records, rig.examples), logits, strict=True
    ):
        assert record["forward_kl"] == pytest.approx(kl(theirs, own).sum().item(), rel=1e-4)
        assert record["reverse_kl"] == pytest.approx(kl(own, theirs).sum().item(), rel=1e-4)
        assert record["agreement"] == (own.argmax(1) == theirs.argmax(1)).sum()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "beta"), [("distill", 0.0), ("distill-on-policy", 1.0)])
def test_one_batch_gives_trls_loss_and_gradient(name, beta, tiny, tmp_path):
    trl = pytest.importorskip("trl.trainer.distillation_trainer")
    folder = tiny("gemma", hidden_size=48)  # TRL takes only heads of one size
    rig = Rig(**CASES[name](tiny, tmp_path) | {"teacher": str(folder)})
    student, teacher = (
        transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
        for name in (rig.job.recipe.model, folder)
    )
    parts = [example.parts[0] for example in rig.examples]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(getattr(part, key)) for part in parts], True)
        for key in ("ids", "weights")
    )
    loss, *_ = trl._chunked_divergence_loss(
        *(model.model(ids[:, :-1].long())[0] for model in (student, teacher.requires_grad_(False))),
        student.lm_head.weight,
        teacher.lm_head.weight,
        mask[:, 1:],
        beta,
        teacher_final_logit_softcapping=teacher.config.final_logit_softcapping,
        temperature=rig.job.recipe.rollout.temperature,
    )
    assert_agree(rig.gradient(), loss_and_gradient(loss, student))


def test_neither_model_builds_all_logits_and_both_share_prefixes(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(divergence, "_CPU_CHUNK", 1)  # so the fewest rows
    rig, seen = Rig(**CASES["distill"](tiny, tmp_path), batch_size=11), SimpleNamespace(rows=[], tokens=[])
    networks = rig.network, rig.objective.teacher.network
    widths = {network.stock.config.vocab_size for network in networks}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            made = operator(*args, **kwargs or {})
            if torch.is_tensor(made) and made.ndim > 1 and made.shape[-1] in widths and not operator.is_view:
                seen.rows.append(made.numel() // made.shape[-1])
            return made

    for network in networks:
        embeddings = network.stock.get_input_embeddings()
        embeddings.register_forward_hook(lambda _, inputs, __: seen.tokens.append(inputs[0].numel()))
    with Watching():
        rig.gradient(micro_batch_tokens=10**6)
    assert max(seen.rows) == 32 < sum(example.weight for example in rig.examples)
    assert len(seen.tokens) == 2 and max(seen.tokens) < 0.7 * sum(example.tokens for example in rig.examples)
