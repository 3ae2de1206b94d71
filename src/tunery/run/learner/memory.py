"""Which optimizations are worth their start-up time, and the memory plan that goes with them."""

from dataclasses import replace
from functools import partial

from tunery.core.console import size
from tunery.core.types import Example
from tunery.loop.executor import Executor
from tunery.loop.plan import Plan, make_plan, refuse_unless_it_fits
from tunery.models.backends import Varlen
from tunery.models.batch import distinct_tokens
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.learner.backends import Stages
from tunery.run.learner.vision import plan_with_images
from tunery.run.learner.workload import passes_of, some_steps
from tunery.sampling.merging import merged_bytes
from tunery.sampling.prepacked import prepacked_bytes
from tunery.sampling.slots import MOST_SLOTS, decoding_bytes

_STEPS_THAT_REPAY_CAPTURE = 16
_STEPS_CAPTURED_AHEAD = 32
_EXAMPLES_CUT_AHEAD = 256
_MOST_GATHERED = 0.7
"""The fraction of the available memory that gathered weights may take during generation."""


def wants_compiling(job: Job, network: Network) -> bool:
    if job.recipe.compile is not None:
        return job.recipe.compile
    if job.balanced:
        return False
    device, rows = network.device, [part.ids for example in _grown(job, 1) for part in example.parts]
    tokens = distinct_tokens(rows) if network.causal and network.share_prefixes else sum(map(len, rows))
    work = 6.0 * network.stock.num_parameters() * job.steps * tokens / device.team.size
    return work > device.compile_repaid_at and device.can_compile()


def plan_and_climb(job: Job, stages: Stages, weights: Weights) -> Plan:
    """The stages after attention: whether each is worth trying depends on the plan, and may change it."""
    plan = first_plan(job, stages, weights)
    refuse_unless_it_fits(plan, stages.network, weights, job.recipe)
    return climb(job, stages, weights, plan)


def first_plan(job: Job, stages: Stages, weights: Weights) -> Plan:
    network, plan = stages.network, _planned(job, stages, weights)
    if (
        network.device.kind != "cpu"
        and network.backend.wide
        and any(network.device.team.gather(plan.checkpointed(plan.largest)))
    ):
        network.take(replace(network.backend, wide=False))  # it doubles what a checkpointed layer keeps
        return _planned(job, stages, weights)
    return plan


def climb(job: Job, stages: Stages, weights: Weights, plan: Plan) -> Plan:
    recipe, network, team = job.recipe, stages.network, stages.network.device.team
    may_capture = recipe.compile is not False and not weights.gathered_bytes
    if stages.compiling and network.backend.packed:
        stages.compile(plan.largest)
        plan = _planned(job, stages, weights)
    weights.by_blocks = any(team.gather(weights.whole_bytes > max(0, _MOST_GATHERED * plan.room)))
    often = bool(job.feed.generates or recipe.eval.metrics)
    if often or (job.sets["eval"] and not weights.gathered_bytes):
        with weights.gathered():
            stages.decoding(compiled=often, captured=may_capture)
    if may_capture and all(team.gather(_repays_capture(job, network, plan))):
        stages.capture()
    steps = (passes_of(network, examples, plan) for examples in some_steps(job, _EXAMPLES_CUT_AHEAD))
    plan = replace(plan, busiest=max(batch.size for batches in steps for batch in batches))
    if not _writes(job) or weights.by_blocks:
        return _with_sampling(job, network, plan)
    beside = _with_sampling(job, network, replace(plan, room=plan.room - weights.whole_bytes))
    return replace(plan, sampling=beside.sampling + weights.whole_bytes)


def _writes(job: Job) -> bool:
    """Whether the model ever generates, if only a few samples."""
    asked = job.sets["eval"] and (job.recipe.eval.samples or job.recipe.eval.metrics)
    return bool(job.feed.generates or (asked and job.method.scores(job).answer_text))


def describe_gathering(job: Job, weights: Weights) -> str:
    """A line of the plan, if the run generates with sharded weights."""
    if not (weights.whole_bytes and _writes(job)):
        return ""
    whole = f"all the weights ({size(weights.whole_bytes)})"
    if not weights.by_blocks:
        return f"To generate, each process gathers {whole}."
    return f"No process has memory for {whole}, so each generated token gathers them again, which is slow."


def _planned(job: Job, stages: Stages, weights: Weights) -> Plan:
    network, longest = stages.network, job.feed.largest(job.longest)
    make = partial(
        make_plan, network, weights, job.recipe, sample=_grown(job, 1), longest=longest, teacher=job.teacher
    )
    with weights.as_in_a_pass():
        plan = plan_with_images(job, network, stages.saved(), make) if job.album else make(stages.saved())
    return replace(plan, micro_batch_tokens=min(network.device.team.gather(plan.micro_batch_tokens)))


def capture_ahead(job: Job, executor: Executor) -> None:
    """The shapes of the first steps, the largest first, so that the others fit into its memory."""
    steps = 1 if job.feed.generates else min(job.steps, _STEPS_CAPTURED_AHEAD)  # rollouts are not known yet
    shares = (executor.own(_grown(job, step + 1)) for step in range(steps))
    batches = [batch for share in shares for _, batch in executor.batches(share)]

    def capture() -> None:
        for batch in sorted(batches, key=lambda batch: -batch.size) if executor.network.graphs else ():
            executor.network.capture(batch)

    executor.fitting(capture)


def _grown(job: Job, step: int) -> list[Example]:
    return [job.feed.largest(example) for example in job.data.examples(step)]


def _repays_capture(job: Job, network: Network, plan: Plan) -> bool:
    """Graphs keep their memory between passes, so evaluation and sampling need as much again."""
    if job.recipe.unfreeze or job.balanced or job.album or job.steps < _STEPS_THAT_REPAY_CAPTURE:
        return False
    if not (network.causal and network.blocks and isinstance(network.backend, Varlen)):
        return False
    if network.mixers:  # a scan's launches follow the tree, and a graph would repeat those of one tree
        return False
    work = 6.0 * sum(p.numel() for p in network.blocks[0].parameters()) * plan.micro_batch_tokens
    return work < network.device.launch_bound_below and 2 * plan.activations(plan.largest, 0) < plan.room


def _with_sampling(job: Job, network: Network, plan: Plan) -> Plan:
    recipe = job.recipe
    held = plan.activations(plan.largest, 0) if network.backend.captured else 0
    if network.decoder:
        network.sampling_bytes = max(1.0, plan.room - held)
    if not (job.feed.generates or recipe.eval.metrics) or not job.method.scores(job).answer_text:
        return plan  # at most it generates a few samples
    most, group = decoded_rows(network), recipe.rollout.group or 1
    asked = [recipe.batch_size if job.feed.generates else 1, *map(len, job.sets["eval"].values())]
    rows = min(most, recipe.rollout.size or max(asked))
    cache = decoding_bytes(network, rows, -(-rows // group), job.longest.tokens, recipe.max_new_tokens)
    if network.sampling_bytes:
        copies = 0 if recipe.quantize else merged_bytes(network)
        return replace(plan, sampling=held + min(network.sampling_bytes, cache + copies))
    cache = min(cache, network.device.micro_batch_tokens * 2**20)  # a wave takes fewer rows instead
    copies = prepacked_bytes(network) if network.device.kind == "cpu" else 0
    return replace(plan, sampling=min(max(plan.room, 0), cache + copies))


def decoded_rows(network: Network) -> int:
    """The most completions that one device generates at a time."""
    return MOST_SLOTS if network.decoder else network.device.micro_batch_tokens // 16
