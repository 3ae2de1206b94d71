"""A run's steps before any is taken: their examples, and the micro-batches that they are split into."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tunery.core.types import Example, Tokens
from tunery.loop.distributed import share_out
from tunery.loop.plan import Plan
from tunery.loop.splitting import example_tokens, micro_batches
from tunery.models.batch import Batch
from tunery.models.networks.causal import CausalNetwork
from tunery.models.networks.network import Network
from tunery.run.job import Job


def some_steps(job: Job, examples: int, answers: float = 1.0) -> list[list[Example]]:
    """All steps, or as many as hold that many `examples`, from all over the run.

    What is yet to be sampled gets the share `answers` of its greatest length.
    """
    count = min(job.steps, max(2, examples // job.recipe.batch_size))
    numbers = [1 + number * job.steps // count for number in range(count)]
    if not job.feed.generates:
        return [list(job.data.examples(number)) for number in numbers]
    group, size = job.recipe.rollout.group or 1, job.recipe.batch_size
    prompts = (job.data.examples(number) for number in numbers)
    return [answered(job, [some[at // group % len(some)] for at in range(size)], answers) for some in prompts]


def answered(job: Job, prompts: Sequence[Example], share: float) -> list[Example]:
    return [_answered(job, prompt, number, share) for number, prompt in enumerate(prompts)]


def run_scale(job: Job, steps: Sequence[Sequence[Example]]) -> float:
    """How many times the examples of these steps the whole run has. An epoch's last step may be short."""
    size, per_epoch = job.recipe.batch_size, job.data.steps_per_epoch
    short = 0 if job.feed.generates else size - len(job.data.examples(per_epoch))
    return (job.steps * size - job.steps // per_epoch * short) / sum(map(len, steps))


def _answered(job: Job, example: Example, number: int, share: float) -> Example:
    """The prompt with a made-up answer, unlike that of any other `number`."""
    if (grown := job.feed.largest(example)) is example:
        return example
    part, most = example.parts[0], int(np.count_nonzero(grown.parts[0].weights))
    prompt = part.ids[:1] if part.context is not None or example.prompt is None else example.prompt
    length = max(1, int(share * min(most, (job.recipe.max_length or 0) - len(prompt))))
    ids = np.concatenate([prompt, np.full(length, number, np.int32)])
    weights = (np.arange(len(ids)) >= len(prompt)).astype(np.float32)
    return replace(example, parts=(Tokens(ids, weights, part.context),))


def passes_of(network: Network, examples: Sequence[Example], plan: Plan) -> list[Batch]:
    """Those of the process that has the most to do. Each has the size that it will have, and no tensors."""
    if (processes := network.device.team.size) > 1:
        shares = ([examples[index] for index in share] for share in share_out(network, examples, processes))
        examples = max(shares, key=lambda share: sum(example_tokens(network, one) for one in share))
    batches = []
    for indices in micro_batches(network, examples, plan.micro_batch_tokens):
        some, trim = [examples[at] for at in indices], isinstance(network, CausalNetwork) and network.trim
        batch = Batch(some, network.device.put, share=network.sharing, trim=trim)
        if not network.backend.packed:
            batch.size = len(batch.parts) * max(map(len, batch.parts))
        batches.append(batch)
    return batches
