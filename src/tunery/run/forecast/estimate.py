"""One way to train a job on some devices: its memory, whether it fits, and its time."""

from dataclasses import dataclass

from tunery.core.types import Example
from tunery.devices.described import DescribedDevice, Description
from tunery.loop.plan import Plan, ceiling, embedding_count, weight_bytes
from tunery.methods.method import Companion
from tunery.models.batch import distinct_tokens
from tunery.models.loading.pretrained import load_config
from tunery.models.networks.classifier import ClassifierNetwork
from tunery.models.networks.network import LanguageNetwork, Network
from tunery.run.forecast.standins import AssumedStages, CountedWeights, hollow_network
from tunery.run.forecast.timing import Clock, Size
from tunery.run.job import Job
from tunery.run.learner.memory import climb, describe_gathering, first_plan, wants_compiling
from tunery.run.learner.sharding import companion_bytes, frozen_bytes, shard_count
from tunery.run.learner.workload import run_scale, some_steps
from tunery.settings.model import Lora

_SHORT_ANSWERS = 0.25
"""The share of `max_new_tokens` that the low end of the time allows for."""
_MEASURED, _FROM_A_SHEET = (0.75, 1.4), (0.8, 1.8)
_COUNTED_EXAMPLES = 4096


@dataclass(frozen=True)
class Estimate:
    """Bytes are those of each device."""

    fits: bool
    peak_bytes: int
    limit_bytes: int
    memory: dict[str, int]
    seconds: float
    seconds_range: list[float]
    time: dict[str, float]
    trained_weights: int
    sharded: bool
    shards: int
    """The devices that hold one copy between them."""
    gathering: str
    """How sharded weights are gathered for generation, if there is any."""
    micro_batch_tokens: int
    checkpointed_layers: int
    layers: int
    offloaded: bool
    padded: bool


class Estimator:
    """For one job's model and data. Ways that have the same adapter share a hollow model."""

    def __init__(self, description: Description) -> None:
        self.description, self.device = description, DescribedDevice(description)
        self._stages: list[tuple[Lora | None, AssumedStages]] = []

    def stages(self, job: Job) -> AssumedStages:
        if not (found := next((s for lora, s in self._stages if lora == job.recipe.lora), None)):
            self._stages.append((job.recipe.lora, found := AssumedStages(hollow_network(job, self.device))))
        return found

    def __call__(self, job: Job) -> Estimate:
        """The steps of `assemble`, in its order."""
        recipe, device, stages = job.recipe, self.device, self.stages(job)
        network, device.held = stages.network, {"runtime": self.description.taken}
        shards = shard_count(job, device)
        # The trainer's first, rough test, before it loads any weight.
        count = job.outline.num_parameters() // shards
        rough = device.used_memory() + weight_bytes(count, recipe, device, embedding_count(job.outline))
        loads = rough <= ceiling(recipe, device)

        weights = CountedWeights(network, device, bool(recipe.quantize), shards)
        stages.start(recipe.packing and not self.description.type.fixed_shapes, wants_compiling(job, network))
        companions = [(self._admit(job, one, shards), one.passes) for one in _companions(job)]
        plan = climb(job, stages, weights, first_plan(job, stages, weights))

        memory, limit = (
            self._parts(plan, weights.gathered_bytes),
            min(self.description.memory, recipe.memory or float("inf")),
        )
        clock = Clock(job, network, weights, plan, self.description.rates, companions)
        time = clock.parts()
        writes = "sampling" in time or recipe.eval.metrics
        least = sum((clock.parts(_SHORT_ANSWERS) if writes else time).values())
        low, high = _MEASURED if self.description.measured else _FROM_A_SHEET
        return Estimate(
            fits=loads and plan.fixed + plan.least <= ceiling(recipe, device),
            peak_bytes=sum(memory.values()),
            limit_bytes=int(limit),
            memory=memory,
            seconds=round(sum(time.values()), 1),
            seconds_range=[round(low * least, 1), round(high * sum(time.values()), 1)],
            time={name: round(seconds, 2) for name, seconds in time.items()},
            trained_weights=weights.count,
            sharded=shards > 1,
            shards=shards,
            gathering=describe_gathering(job, weights),
            micro_batch_tokens=plan.micro_batch_tokens,
            checkpointed_layers=plan.checkpointed(plan.fullest),
            layers=plan.layers,
            offloaded=plan.offloads(plan.fullest),
            padded=not network.backend.packed,
        )

    def _admit(self, job: Job, companion: Companion, shards: int) -> Size | None:
        """Enter it in the ledger."""
        held, ref = self.device.held, companion.ref
        own = companion_bytes(job, companion, self.device) / (1 if companion.whole else shards)
        held["frozen models"] = held.get("frozen models", 0) + own
        if ref is None:
            return None
        kind = companion.network or job.network
        model = kind.outline(load_config(ref), ref.trust_remote_code)
        if shards > 1 and not companion.whole:  # a teacher's embeddings and head stay gathered
            ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
            held["frozen models"] += frozen_bytes(model, ends, self.device.dtype.itemsize, False)
        return Size.of(model, model, issubclass(kind, LanguageNetwork))

    def _parts(self, plan: Plan, gathered: float) -> dict[str, int]:
        held = self.device.held | {"gathered weights": gathered}
        scratch = plan.fixed - sum(held.values()) - plan.optimizer
        runtime = held.pop("runtime")
        passes = {"activations": plan.kept, "sampling": max(0, plan.sampling - plan.kept)}
        parts = {**held, "optimizer": plan.optimizer, **passes, "buffers": scratch, "runtime": runtime}
        return {name: round(value) for name, value in parts.items()}


def _companions(job: Job) -> list[Companion]:
    rewards = job.rewards.models if job.rewards else []
    return [
        *job.companions,
        *(Companion(model.name, model.ref, ClassifierNetwork, whole=True) for model in rewards),
    ]


def count_tokens(job: Job, network: Network) -> dict[str, int]:
    """In the whole run: all, and those left once prefixes are shared. A long run is counted by a sample."""
    steps = some_steps(job, _COUNTED_EXAMPLES)

    def distinct(step: list[Example]) -> int:
        rows = [part.ids for example in step for part in example.parts]
        return distinct_tokens(rows) if network.sharing else sum(example.tokens for example in step)

    counts = {
        "tokens": sum(example.tokens for step in steps for example in step),
        "distinct_tokens": sum(map(distinct, steps)),
    }
    return {name: round(count * run_scale(job, steps)) for name, count in counts.items()} | {
        "counted_steps": len(steps)
    }
