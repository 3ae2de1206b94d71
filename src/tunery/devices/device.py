"""What a run asks of its hardware."""

import gc
import re
from collections.abc import Callable
from functools import cached_property
from importlib.util import find_spec
from typing import Protocol

import torch

from tunery.core.console import warn
from tunery.core.errors import SettingError
from tunery.core.types import T
from tunery.devices.team import Team

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OUT_OF_MEMORY = re.compile(
    "|".join(
        [
            "out.?of.?(device.|host.)?memory",  # CUDA, ROCm, MPS, XPU
            "can(no|')t allocate memory|(not enough|insufficient) memory",  # the host on Unix; on Windows
            "paging file is too small",  # mapping a file on Windows
            "bad.alloc",  # C++, in libstdc++'s words and in MSVC's
            "(status_?|cufft_)alloc_?failed|(device|host)_allocation_failed",  # cuBLAS, cuDNN and their kin
            "invalid buffer size",  # MPS, for a tensor larger than Metal allows
            "ur_result_error_out_of_resources",  # XPU. Triton's "out of resource" is about a kernel's tiles
            "resource_exhausted",  # XLA
        ]
    ),
    re.IGNORECASE,
)


class Capture(Protocol):
    """Records work on the device, to be launched again as a whole. The records share their memory."""

    def rehearse(self, work: Callable[[], object]) -> None:
        """Run `work` for what it does once, such as compiling. It raises if `work` waits for the device."""
        ...

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """The tensors that `work` returns, and a function that fills them. Nothing has run yet."""
        ...


class Device:
    """A device and the precision that it computes in. The defaults suit an accelerator."""

    kind: str
    micro_batch_tokens = 16384
    """The size beyond which a forward pass is no faster per token."""
    fused_optimizer = False
    compile_repaid_at = float("inf")
    """The FLOPs in a run from which torch.compile saves more time than it takes."""
    launch_bound_below = 0.0
    """The FLOPs in one block's pass under which the host cannot launch kernels as fast as they run."""

    fixed_shapes = False
    """Whether each new shape of a tensor costs a compilation."""
    backend: str | None = None
    """What torch.distributed moves this device's tensors with, if several can train together."""
    interface_variables: tuple[str, ...] = ("GLOO_SOCKET_IFNAME",)
    """The environment variables that choose that backend's network interface."""
    remedy = "Install a build of torch for it, and its driver."
    """What to do when the device is there and torch does not see it."""

    def __init__(self, precision: str = "auto", team: Team | None = None) -> None:
        self.team = team or Team()
        self.torch = self._claim(self.team.device_index)
        native = self.native_precisions()
        self.precision = native[0] if precision == "auto" else precision
        if self.precision not in native:
            warn(
                f"{self.name()} has no {precision} instructions, so {precision} can be a hundred times "
                f"slower than {native[0]}. Leave out --precision to get {native[0]}."
            )
        self.dtype = DTYPES[self.precision]

    def __str__(self) -> str:
        return f"{self.name()} in {self.precision}"

    @classmethod
    def present(cls) -> bool:
        return torch.get_device_module(cls.kind).is_available()

    @classmethod
    def preferred(cls) -> bool:
        """Whether to take it without being asked."""
        return cls.present()

    @classmethod
    def count(cls) -> int:
        """How many processes can each have one."""
        return torch.get_device_module(cls.kind).device_count()

    @classmethod
    def abort_collectives(cls) -> None:
        """Free a thread that waits for a process which has died. Most backends notice by themselves."""

    def _claim(self, index: int) -> torch.device:
        if index >= self.count():
            raise SettingError(
                f"This is process {index + 1} on its node, which has {self.count()} {self.kind} "
                "devices. Start one process per device."
            )
        torch.get_device_module(self.kind).set_device(index)
        return torch.device(self.kind, index)

    def name(self) -> str:
        return torch.get_device_module(self.kind).get_device_name(self.torch)

    def details(self) -> str:
        """What a bug report needs beyond the name."""
        return ""

    def native_precisions(self) -> list[str]:
        """What the hardware computes at full speed, the best for training first."""
        bf16 = torch.get_device_module(self.kind).is_bf16_supported(including_emulation=False)
        return ["bf16", "fp16", "fp32"] if bf16 else ["fp16", "fp32"]

    def can_compile(self) -> bool:
        return find_spec("triton") is not None

    def attentions(self, compiling: bool) -> list[str]:
        """The kinds of attention to try, the fastest first."""
        return ["blockwise"]

    def chunk_logits(self) -> int:
        """How many logits the LM head computes at a time."""
        return 2**26

    def capture(self) -> Capture:
        raise NotImplementedError(f"{self.name()} has no graphs")

    @cached_property
    def recurring_capture(self) -> Capture:
        """For graphs that are recorded again and again, so that they take the same memory each time."""
        return self.capture()

    def synchronize(self) -> None:
        torch.get_device_module(self.kind).synchronize()

    def random_state(self) -> bytes:
        """It changes whenever a random number is drawn, here or on the host."""
        states = [torch.get_rng_state()]
        if self.kind != "cpu":
            states.append(torch.get_device_module(self.kind).get_rng_state(self.torch))
        return b"".join(state.numpy().tobytes() for state in states)

    def used_memory(self) -> int:
        return torch.get_device_module(self.kind).memory_reserved(self.torch)

    def free_memory(self) -> int:
        return torch.get_device_module(self.kind).mem_get_info(self.torch)[0]

    def host_memory(self) -> int:
        """What the host has free for this device's activations; 0 where moving them there gains nothing."""
        return 0

    def release_memory(self) -> None:
        gc.collect()
        torch.get_device_module(self.kind).empty_cache()

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy from the host without waiting for the device's queue."""
        return tensor.to(self.torch)

    def admit(self, module: torch.nn.Module) -> None:
        """Do what must come before a model's weights are placed here, one by one."""

    def flush(self) -> None:
        """Start what has been asked for so far, on a device that only records it until then."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only a few allocators raise torch's own error. The others are told by their words."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError | OSError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )
