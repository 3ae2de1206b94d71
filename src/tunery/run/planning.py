"""Which stages a run repays, and the memory plan that goes with them."""

from dataclasses import replace

from tunery.core.types import Example
from tunery.loop.executor import Executor
from tunery.loop.plan import Plan, make_plan
from tunery.models.backends import Varlen
from tunery.models.batch import distinct_tokens
from tunery.models.networks.network import Network
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.stages import Stages
from tunery.sampling.merging import merged_bytes
from tunery.sampling.slots import MOST_SLOTS, decoding_bytes

_STEPS_THAT_REPAY_CAPTURE = 16
_STEPS_CAPTURED_AHEAD = 32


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
    recipe, network, team = job.recipe, stages.network, stages.network.device.team
    may_capture = recipe.compile is not False and not weights.gathered_bytes

    def planned() -> Plan:
        with weights.as_in_a_pass():
            plan = make_plan(network, weights, recipe, _grown(job, 1), job.feed.largest(job.longest))
        return replace(plan, micro_batch_tokens=min(team.gather(plan.micro_batch_tokens)))

    plan = planned()
    if (
        network.device.kind != "cpu"
        and network.backend.wide
        and any(team.gather(plan.checkpointed(plan.largest)))
    ):
        network.take(replace(network.backend, wide=False))  # it doubles what a checkpointed layer keeps
        plan = planned()
    if stages.compiling and network.backend.packed:
        stages.compile(plan.largest)
        plan = planned()
    often = bool(recipe.rewards or recipe.eval.metrics)
    if often or (job.sets["eval"] and not weights.gathered_bytes):
        with weights.gathered():
            stages.decoding(compiled=often, captured=may_capture)
    if may_capture and all(team.gather(_repays_capture(job, network, plan))):
        stages.capture()
    return _with_sampling(job, network, plan) if network.decoder else plan


def capture_ahead(job: Job, executor: Executor) -> None:
    """The shapes of the first steps, the largest first, so that the others fit into its memory."""
    steps = 1 if job.recipe.rewards else min(job.steps, _STEPS_CAPTURED_AHEAD)  # rollouts are not known yet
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
    if job.recipe.unfreeze or job.balanced or network.vision or job.steps < _STEPS_THAT_REPAY_CAPTURE:
        return False
    if not (network.causal and network.blocks and isinstance(network.backend, Varlen)):
        return False
    if network.mixers:  # a scan's launches follow the tree, and a graph would repeat those of one tree
        return False
    work = 6.0 * sum(p.numel() for p in network.blocks[0].parameters()) * plan.micro_batch_tokens
    return work < network.device.launch_bound_below and 2 * plan.activations(plan.largest, 0) < plan.room


def _with_sampling(job: Job, network: Network, plan: Plan) -> Plan:
    recipe = job.recipe
    held = plan.activations(plan.largest, 0) if network.graphs else 0
    network.sampling_bytes = max(1.0, plan.room - held)
    if not (recipe.rewards or recipe.eval.metrics):  # then it only writes a few samples
        return plan
    rows, group = min(MOST_SLOTS, recipe.rollout.size or MOST_SLOTS), recipe.rollout.group or 1
    cache = decoding_bytes(network, rows, rows // group, job.longest.tokens, recipe.max_new_tokens)
    return replace(plan, sampling=held + min(network.sampling_bytes, cache + merged_bytes(network)))
