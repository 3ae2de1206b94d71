"""How long a run takes: its arithmetic at the device's matmul rate, and all else at its memory's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import nn

from tunery.core.images import images_in
from tunery.core.types import Example
from tunery.devices.described import Rates
from tunery.loop.moments import embedding_tables
from tunery.loop.plan import Plan
from tunery.models.batch import Batch, distinct_tokens
from tunery.models.loading.senses import Sight, other_senses
from tunery.models.networks.network import LanguageNetwork, Network
from tunery.models.weights.masters import Weights
from tunery.run.job import Job
from tunery.run.learner.memory import decoded_rows
from tunery.run.learner.vision import image_costs
from tunery.run.learner.workload import answered, passes_of, run_scale, some_steps
from tunery.sampling.cache import token_bytes

_EXAMPLES = 256
_DISK = 1e9
"""Bytes a second."""
_HOST_FLOPS = 5e11
_PROBE_TOKENS = 320
"""About those of the guard's passes, and of the check of a saved model."""
_SECONDS_BETWEEN_SAVES = 600
_SAMPLES, _GLIMPSE = 4, 64


@dataclass(frozen=True)
class _Costs:
    """What a kind of device loses beside its matmuls."""

    traffic: float
    """How often a pass moves each byte that it keeps."""
    attention: float
    """How many times slower than a matmul it is."""
    layer: float
    """The host's seconds for a layer of a pass, and `decoding` for a layer of a token."""
    decoding: float
    start: float
    """Seconds, without the weights' own."""


_CPU = _Costs(traffic=45, attention=3, layer=2e-3, decoding=5e-4, start=8)
_GPU = _Costs(traffic=9, attention=3, layer=5e-3, decoding=1e-3, start=30)
_UNCOMPILED = 2
"""How many times the traffic of a GPU's compiled blocks."""
_REPLAYED_LAYER, _REPLAYED_DECODING = 4e-4, 1e-4
"""The seconds that a layer's small kernels take even in a CUDA graph."""
_COMPILING = 60
_UPDATE_BYTES = {4: 36, 2: 52}
"""What an update moves for each weight, by the width of the type that the model computes in."""
_LOGIT_BYTES = 24


@dataclass(frozen=True)
class Size:
    """The weights that each token is multiplied by."""

    body: float
    trained: float
    head: float
    trained_head: float

    @classmethod
    def of(cls, model: nn.Module, stock: nn.Module, predicts: bool) -> "Size":
        """`stock` is the `transformers` model in `model`."""
        config = stock.config.get_text_config()  # type: ignore[operator, union-attr]
        head = (predicts and stock.get_output_embeddings()) or nn.Identity()  # type: ignore[operator]
        idle = {p for layer in (head, *other_senses(model).values()) for p in layer.parameters()}
        idle |= embedding_tables(model)
        chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
        stacks = [p for name, p in model.named_parameters() if ".experts." in name and p.ndim == 3]
        routed = chosen / len(stacks[0]) if stacks else 1
        # The tokens of a pass are those of both sides, and each goes through one.
        side = 0.5 if config.is_encoder_decoder else 1
        used = {
            p: side * p.numel() * (routed if ".experts." in name else 1)
            for name, p in model.named_parameters()
            if p.ndim > 1 and p not in idle
        }
        ends = {p: p.numel() for p in head.parameters()}
        trained, trained_head = (sum(n for p, n in some.items() if p.requires_grad) for some in (used, ends))
        return cls(sum(used.values()), trained, sum(ends.values()), trained_head)


@dataclass(frozen=True)
class Clock:
    """Seconds, on the process that has the most to do."""

    job: Job
    network: Network
    weights: Weights
    plan: Plan
    rates: Rates
    companions: Sequence[tuple[Size | None, float]]
    """Each one's size, unless it is the trained model's, and its forward passes over an example."""

    def parts(self, answers: float = 1.0) -> dict[str, float]:
        """`answers` is the share of `max_new_tokens` that sampled answers take."""
        job, recipe = self.job, self.job.recipe
        steps = some_steps(job, _EXAMPLES, answers)
        found = {"start": self._start(), "training": run_scale(job, steps) * sum(map(self._step, steps))}
        if flops := _vision_flops(job, steps):
            found["images"] = flops / self.rates.flops / self.network.device.team.size
        if job.feed.generates:
            size = recipe.rollout.size or recipe.batch_size
            rollouts = math.ceil(job.steps / (self._reuse * math.ceil(size / recipe.batch_size)))
            sampling = self._sampling(
                steps[0], size, recipe.rollout.group or 1, answers * recipe.max_new_tokens
            )
            found["sampling"] = rollouts * sampling
        if sets := job.sets["eval"].values():
            once = sum(self._evaluation(examples, answers) for examples in sets)
            found["evaluation"] = (1 + self._times(recipe.eval.every)) * once
        saves = self._times(recipe.save.every)
        saves += 0 if recipe.save.every else int(sum(found.values()) // _SECONDS_BETWEEN_SAVES)
        return found | {"saving": saves * 12 * self.weights.count / _DISK + self._publishing()}

    @cached_property
    def _size(self) -> Size:
        return Size.of(self.network, self.network.stock, isinstance(self.network, LanguageNetwork))

    @cached_property
    def _parameters(self) -> int:
        return sum(p.numel() for p in self.network.parameters())

    @cached_property
    def _token_bytes(self) -> int:
        return token_bytes(self.network)

    @cached_property
    def _shape(self) -> tuple[int, int]:
        """The vocabulary and the width."""
        vocabulary, width = self.network.stock.get_input_embeddings().weight.shape
        return vocabulary, width

    @property
    def _costs(self) -> _Costs:
        return _CPU if self.network.device.kind == "cpu" else _GPU

    @property
    def _reuse(self) -> int:
        """How often an example is trained on, for once that the companions read it."""
        return self.job.recipe.rollout.passes or 1 if self.job.feed.generates else 1

    def _times(self, every: int | str | None) -> int:
        period = self.job.feed.steps_per_epoch if isinstance(every, str) else every
        return math.ceil(self.job.steps / (period or self.job.steps))

    def _start(self) -> float:
        guard = 6 * _PROBE_TOKENS * (self._size.body + self._size.head) / self.rates.flops
        return (
            self._costs.start
            + self.network.backend.compiled * _COMPILING
            + guard
            + 4 * self._parameters / _DISK
        )

    def _publishing(self) -> float:
        """The model is loaded again and tried on the host; with an adapter, also before and after merging."""
        loads, on_cpu = 3 if self.job.recipe.lora else 1, self._costs is _CPU
        trial = 2 * _PROBE_TOKENS * (self._size.body + self._size.head)
        trials = (loads + on_cpu) * trial / (self.rates.flops if on_cpu else _HOST_FLOPS)
        return trials + (1 + loads) * 4 * self._parameters / _DISK

    def _step(self, examples: Sequence[Example]) -> float:
        device, size, rates = self.network.device, self._size, self.rates
        width, seconds = device.dtype.itemsize, 0.0
        rollout = self.job.recipe.rollout
        # Unless a rollout is one step, the policy reads it once as it was when it sampled.
        measured = bool(self.job.rewards) and (self._reuse, rollout.size) != (1, len(examples))
        for batch in passes_of(self.network, examples, self.plan):
            again = self.plan.checkpointed(batch.size) / max(1, self.plan.layers)
            body = (2 + again) * size.body + size.trained
            own = self._pass(batch, body, 2 * size.head + size.trained_head, 1 + again / 3)
            if self.weights.gathered_bytes:  # twice gathered and once reduced, while the blocks compute
                own = max(own, (2 * width * self._parameters + 4 * self.weights.count) / rates.link)
            own += 3 * 4 * size.trained / rates.memory  # each pass adds to the whole gradient
            seconds += own + (self._companions(batch) + measured * self._forward(batch, size)) / self._reuse
        if device.team.size > 1 and not self.weights.gathered_bytes:
            seconds += 8 * self.weights.count * (1 - 1 / device.team.size) / rates.link
        return seconds + _UPDATE_BYTES[width] * self.weights.held / rates.memory

    def _companions(self, batch: Batch) -> float:
        return sum(passes * self._forward(batch, size or self._size) for size, passes in self.companions)

    def _forward(self, batch: Batch, size: Size) -> float:
        return self._pass(
            batch, size.body, size.head, size.body / max(1, self._size.body) / 3, replayed=False
        )

    def _pass(self, batch: Batch, body: float, head: float, share: float, replayed: bool = True) -> float:
        """From the multiplications for each token and target, and a `share` of a pass's other work."""
        costs, plan, (vocabulary, width) = self._costs, self.plan, self._shape
        on_cpu, targets = costs is _CPU, sum(map(len, batch.targets)) if head else 0
        pairs = sum(len(branch.places) ** 2 - branch.shared**2 for branch in batch.branches)
        attention = 6 * plan.layers * width * pairs * (1 if self.network.causal else 2)
        flops = 2 * (body * batch.size + head * targets) + share * costs.attention * attention
        traffic = costs.traffic * (1 if on_cpu or self.network.backend.compiled else _UNCOMPILED)
        moved = share * traffic * plan.layers * plan.layer_bytes * batch.size
        moved += min(1, share) * _LOGIT_BYTES * vocabulary * targets / (1 + self.network.backend.compiled)
        if self.job.recipe.quantize:  # each use of a weight writes it out in full, and reads that
            moved += body * 2 * self.network.device.dtype.itemsize
        busy = flops / self.rates.flops + moved / self.rates.memory
        if replayed and self.network.backend.captured:
            return busy + plan.layers * _REPLAYED_LAYER
        host = share * plan.layers * costs.layer
        return busy + host if on_cpu else max(busy, host)

    def _evaluation(self, examples: Sequence[Example], answers: float) -> float:
        job, recipe = self.job, self.job.recipe
        some = [examples[at] for at in range(0, len(examples), math.ceil(len(examples) / _EXAMPLES))]
        batches = passes_of(self.network, some, self.plan)
        seconds = sum(self._forward(batch, self._size) for batch in batches)
        seconds += 0 if job.feed.generates else sum(map(self._companions, batches))
        seconds *= len(examples) / len(some)
        if not job.method.scores(job).answer_text or all(example.prompt is None for example in some):
            return seconds
        rows, tokens = len(examples), recipe.max_new_tokens
        if not (recipe.rewards or recipe.eval.metrics):
            rows = min(rows, _SAMPLES if recipe.eval.samples is None else recipe.eval.samples)
            tokens = min(tokens, _GLIMPSE) if recipe.eval.samples is None else tokens
        if job.rewards:  # reward models read every completion
            completions = passes_of(self.network, answered(job, some, answers), self.plan)
            judges = self.companions[len(job.companions) :]
            each = sum(self._forward(batch, size) for batch in completions for size, _ in judges if size)
            seconds += each * len(examples) / len(some)
        return seconds + self._sampling(some, rows, 1, answers * tokens)

    def _sampling(self, like: Sequence[Example], rows: int, group: int, tokens: float) -> float:
        """For `rows` answers of `tokens` to prompts `like` these, `group` to each."""
        network, size, rates = self.network, self._size, self.rates
        prompts = [example.prompt for example in like[::group] if example.prompt is not None]
        rows = math.ceil(rows / network.device.team.size)
        if not (rows and prompts):
            return 0.0
        depth, unshared = sum(map(len, prompts)) / len(prompts), distinct_tokens(prompts) / len(prompts)
        waves, weights = math.ceil(rows / decoded_rows(network)), size.body + size.head
        flops = 2 * (math.ceil(rows / group) * unshared * size.body + rows * tokens * weights)
        cache = (depth + tokens / 2) * self._token_bytes + _LOGIT_BYTES * self._shape[0]
        moved = tokens * (waves * weights * network.device.dtype.itemsize + rows * cache)
        layer = _REPLAYED_DECODING if network.decoder and network.decoder.captured else self._costs.decoding
        return flops / rates.flops + moved / rates.memory + waves * tokens * self.plan.layers * layer


def _vision_flops(job: Job, steps: Sequence[Sequence[Example]]) -> float:
    """In the whole run, from some of its `steps`. A frozen vision encoder reads each image once."""
    ids = (part.ids for step in steps for example in step for part in example.parts)
    if not job.album or not (
        images := {image.key: len(image.places) for row in ids for image in images_in(row)}
    ):
        return 0.0
    once = image_costs(job).flops * sum(images.values())
    if job.sight is Sight.TOWER:
        return 3 * once * run_scale(job, steps)
    return once * max(1, run_scale(job, steps) * min(1, job.feed.steps_per_epoch / job.steps))
