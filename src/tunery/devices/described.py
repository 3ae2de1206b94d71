"""A device as the planner sees it, which need not be here. Its memory is a ledger."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tunery.core.errors import SettingError
from tunery.core.types import T
from tunery.devices.accelerators import Cuda
from tunery.devices.device import DTYPES, Device
from tunery.devices.gpus import Gpu
from tunery.devices.team import Team

_MATMUL_SHARE = 0.7
_BANDWIDTH_SHARE = 0.8
"""Of the data sheet's figures. With these, the steps that were timed on an H200 come out right."""
_CUDA_CONTEXT = 0.6e9
_HOST_MEMORY = 64e9
"""For each GPU that is named."""
_BETWEEN_NODES = 200e9
"""For more than eight GPUs: half of what eight InfiniBand links of 400 Gb/s carry."""
_UNKNOWN_LINK = {"cpu": 2e9, "cuda": 32e9}
_MEASURED_SECONDS = 0.25
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Rates:
    """What one device sustains in a second."""

    flops: float
    memory: float
    link: float
    """The bytes that it sends to the others."""


@dataclass(frozen=True)
class Description:
    type: type[Device]
    name: str
    count: int
    precision: str
    memory: float
    """Of each device: what is free, and what the process has taken so far."""
    taken: float
    host_memory: float
    compiles: bool
    rates: Rates
    measured: bool
    """Whether the rates were measured here, or come from a data sheet."""


def describe_gpus(gpu: Gpu, count: int, precision: str) -> Description:
    if precision == "bf16" and not gpu.bf16:
        raise SettingError(f"precision: a {gpu.name} has no bf16 instructions. Leave out --precision.")
    precision = precision if precision != "auto" else "bf16" if gpu.bf16 else "fp16"
    flops = 1e12 * (gpu.float32_teraflops if precision == "fp32" else gpu.teraflops)
    link = min(1e9 * gpu.link * _BANDWIDTH_SHARE, _BETWEEN_NODES if count > _GPUS_IN_A_NODE else math.inf)
    rates = Rates(_MATMUL_SHARE * flops, _BANDWIDTH_SHARE * 1e9 * gpu.bandwidth, link)
    memory = 1e9 * gpu.gigabytes
    return Description(
        Cuda, gpu.name, count, precision, memory, _CUDA_CONTEXT, _HOST_MEMORY, True, rates, measured=False
    )


def describe_device(device: Device, count: int, width: int) -> Description:
    """`count` devices like this one, timed on a matmul of a model that is `width` wide."""
    device.release_memory()
    sharing = count if device.kind == "cpu" else 1  # the cores and the memory
    taken, free = device.used_memory(), device.free_memory()
    flops, bandwidth = _flops(device, width) / sharing, _bandwidth(device) / sharing
    device.release_memory()
    rates = Rates(flops, bandwidth, _UNKNOWN_LINK.get(device.kind, _UNKNOWN_LINK["cuda"]))
    memory, host = (taken + free) / sharing, device.host_memory() / count
    compiles = device.can_compile()
    return Description(
        type(device), device.name(), count, device.precision, memory, taken, host, compiles, rates, True
    )


def _flops(device: Device, width: int) -> float:
    """A linear layer's forward and backward pass. It is small at first, as emulated types are very slow."""
    most = min(width, 1024 if device.kind == "cpu" else 4096)

    def rate(rows: int, inputs: int) -> float:
        states = torch.randn(rows, inputs, device=device.torch).to(device.dtype)
        weight = torch.randn(2 * inputs, inputs, device=device.torch).to(device.dtype)
        return 8 * rows * inputs**2 / _seconds(device, lambda: states @ weight.T @ weight)

    slow = rate(64, min(most, 128))
    return slow if slow < 3e9 else rate(device.micro_batch_tokens // 2, most)


def _bandwidth(device: Device) -> float:
    """Of tensors that no cache holds."""
    first, second = torch.ones(2, 2**23 if device.kind == "cpu" else 2**26, device=device.torch)
    return 3 * first.nbytes / _seconds(device, lambda: first.add_(second))


def _seconds(device: Device, work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or (sum(times) < _MEASURED_SECONDS and len(times) < 30):
        began = time.perf_counter()
        work()
        device.flush()
        if not device.fixed_shapes:
            device.synchronize()
        times.append(time.perf_counter() - began)
    return sorted(times)[len(times) // 3]  # what else the machine does only ever adds


class _Alike(Team):
    """One process that stands for all."""

    def gather(self, value: T) -> list[T]:
        return [value]


class DescribedDevice(Device):
    """What runs on it runs on this machine's CPU, and takes no memory until it is entered in `held`."""

    def __init__(self, description: Description) -> None:
        like = description.type
        self.description, self.kind, self.torch = description, like.kind, torch.device("cpu")
        node = description.count if description.measured else min(description.count, _GPUS_IN_A_NODE)
        self.team = _Alike(size=description.count, neighbours=node)
        self.precision, self.dtype = description.precision, DTYPES[description.precision]
        self.micro_batch_tokens, self.compile_repaid_at = like.micro_batch_tokens, like.compile_repaid_at
        self.launch_bound_below = like.launch_bound_below
        self.held = {"runtime": description.taken}

    def name(self) -> str:
        return self.description.name

    def can_compile(self) -> bool:
        return self.description.compiles

    def attentions(self, compiling: bool) -> list[str]:
        """The reference kernel keeps what the fused ones do."""
        return ["looped"] * (self.kind == "cuda" or compiling) + ["blockwise"]

    def chunk_logits(self) -> int:
        return Cuda.logits_in(self.description.memory) if self.kind == "cuda" else super().chunk_logits()

    def used_memory(self) -> int:
        return int(sum(self.held.values()))

    def free_memory(self) -> int:
        return int(self.description.memory - self.used_memory())

    def host_memory(self) -> int:
        return int(self.description.host_memory)

    def release_memory(self) -> None:
        pass
