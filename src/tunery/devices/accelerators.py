"""Each type of device: CUDA, XPU, MPS, XLA and the CPU."""

import gc
import os
import platform
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from tunery.core.console import size
from tunery.core.errors import SettingError
from tunery.devices import host
from tunery.devices.cuda_graphs import CudaGraphs
from tunery.devices.device import Capture, Device
from tunery.devices.team import Team


class Cuda(Device):
    """NVIDIA, and AMD under ROCm."""

    kind = "cuda"
    fused_optimizer = True
    compile_repaid_at = 1e16
    launch_bound_below = 2e12
    backend = "cpu:gloo,cuda:nccl"
    interface_variables = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    remedy = "Install a CUDA or ROCm build of torch, and check the driver and CUDA_VISIBLE_DEVICES."

    @classmethod
    def abort_collectives(cls) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.distributed_c10d._abort_process_group()

    def details(self) -> str:
        card = torch.cuda.get_device_properties(self.torch)
        toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        triton = import_module("triton").__version__ if self.can_compile() else "missing"
        return (
            f"; capability {card.major}.{card.minor}, {size(card.total_memory)}, {toolkit}, Triton {triton}"
        )

    def attentions(self, compiling: bool) -> list[str]:
        if torch.cuda.get_device_capability(self.torch) < (8, 0):
            return ["efficient", "blockwise"]
        flex = ["flex"] * self.can_compile()
        fused = ["efficient", *flex] if self.precision == "fp32" else ["flash", *flex, "efficient"]
        return [*fused, "blockwise"]

    def host_memory(self) -> int:
        return host.free_memory() // self.team.neighbours

    def chunk_logits(self) -> int:
        return self.logits_in(torch.cuda.get_device_properties(self.torch).total_memory)

    @staticmethod
    def logits_in(memory: float) -> int:
        return 2**28 if memory > 32e9 else 2**26

    def capture(self) -> Capture:
        return CudaGraphs(self.torch)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self.torch, non_blocking=True)


class Xpu(Device):
    kind = "xpu"
    backend = "cpu:gloo,xpu:xccl"


class Mps(Device):
    kind = "mps"
    micro_batch_tokens = 4096
    remedy = "It needs a Mac with Apple silicon, and a Python built for arm64."

    def _claim(self, index: int) -> torch.device:
        return torch.device("mps")

    def name(self) -> str:
        return "Apple MPS"

    def native_precisions(self) -> list[str]:
        return ["bf16", "fp16", "fp32"] if torch.backends.mps.is_macos_or_newer(14, 0) else ["fp32", "fp16"]

    def used_memory(self) -> int:
        return torch.mps.driver_allocated_memory()

    def free_memory(self) -> int:
        return min(torch.mps.recommended_max_memory() - self.used_memory(), host.free_memory())


class Xla(Device):
    """A TPU, or whatever else PJRT_DEVICE names."""

    kind = "xla"
    micro_batch_tokens = 4096
    fixed_shapes = True
    remedy = "Install the torch-xla of the same version as torch, and set PJRT_DEVICE."

    @classmethod
    def present(cls) -> bool:
        return find_spec("torch_xla") is not None

    @classmethod
    def preferred(cls) -> bool:
        named = os.environ.get("PJRT_DEVICE")
        return cls.present() and (named == "TPU" if named else find_spec("libtpu") is not None)

    @classmethod
    def count(cls) -> int:
        return 1

    @property
    def _xla(self) -> Any:
        return import_module("torch_xla")

    def _claim(self, index: int) -> torch.device:
        try:
            return self._xla.device()
        except (ImportError, RuntimeError) as error:
            raise SettingError(f"device: torch-xla does not start ({error}). {self.remedy}") from error

    def name(self) -> str:
        return f"XLA ({self._xla.runtime.device_type()})"

    def native_precisions(self) -> list[str]:
        return ["fp32"] if self._on_host() else ["bf16", "fp32"]

    def can_compile(self) -> bool:
        return False

    def used_memory(self) -> int:
        return host.used_memory() if self._on_host() else self._memory()["bytes_used"]

    def free_memory(self) -> int:
        return host.free_memory() if self._on_host() else self._memory()["bytes_limit"] - self.used_memory()

    def release_memory(self) -> None:
        gc.collect()

    def admit(self, module: torch.nn.Module) -> None:
        part: Any
        for part in module.modules():
            if getattr(part, "use_kernels", False):  # `transformers` would look for some, and fail
                part.use_kernels = False
        for parameter in module.parameters():  # `data` cannot be set to XLA's tensors, and `to` unties them
            moved = torch.nn.Parameter(parameter.detach().to(self.torch), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, moved)

    def flush(self) -> None:
        self._xla.sync()

    def _on_host(self) -> bool:
        return self._xla.runtime.device_type() == "CPU"

    def _memory(self) -> dict[str, int]:
        return self._xla.core.xla_model.get_memory_info(self.torch)


class Cpu(Device):
    kind = "cpu"
    micro_batch_tokens = 1024
    fused_optimizer = True
    backend = "gloo"

    @classmethod
    def count(cls) -> int:
        return sys.maxsize  # they share the cores

    def _claim(self, index: int) -> torch.device:
        host.keep_freed_pages()
        return torch.device("cpu")

    def name(self) -> str:
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"

    def native_precisions(self) -> list[str]:
        # Not mkldnn's own test, which also says yes where it only emulates bf16.
        bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return ["bf16", "fp32"] if bf16 else ["fp32"]

    def can_compile(self) -> bool:
        return any(shutil.which(compiler) for compiler in ("g++", "clang++"))

    def attentions(self, compiling: bool) -> list[str]:
        return ["looped", "blockwise"] if compiling else ["blockwise"]

    def used_memory(self) -> int:
        return host.used_memory()

    def free_memory(self) -> int:
        return host.free_memory() // self.team.neighbours

    def release_memory(self) -> None:
        gc.collect()
        host.release_freed_pages()


DEVICE_TYPES: dict[str, type[Device]] = {
    device_type.kind: device_type for device_type in (Cuda, Xpu, Mps, Xla, Cpu)
}


def find_device_type(kind: str) -> type[Device]:
    if kind == "auto":
        return next(device_type for device_type in DEVICE_TYPES.values() if device_type.preferred())
    if kind not in DEVICE_TYPES:
        raise SettingError(f"device: '{kind}' should be auto or one of {', '.join(DEVICE_TYPES)}.")
    if not DEVICE_TYPES[kind].present():
        raise SettingError(
            f"device: there is no {kind} device here, or torch {torch.__version__} was built without it. "
            f"{DEVICE_TYPES[kind].remedy} Or use --device cpu, or leave the setting out."
        )
    return DEVICE_TYPES[kind]


def open_device(kind: str = "auto", precision: str = "auto", team: Team | None = None) -> Device:
    return find_device_type(kind)(precision, team)
