"""All that is specific to a brand of hardware."""

import gc
import platform
import shutil
from importlib.util import find_spec

import torch

from tunery.core.console import warn
from tunery.core.errors import SettingError
from tunery.devices import host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Device:
    """A device and the precision that it computes in. The defaults suit an accelerator."""

    kind: str
    micro_batch_tokens = 16384
    """The size beyond which a forward pass is no faster per token."""
    flex_attention = False
    fused_optimizer = False
    compile_repaid_at = float("inf")
    """The FLOPs in a run from which torch.compile saves more time than it takes."""

    def __init__(self, precision: str = "auto", index: int = 0) -> None:
        self.torch = self._claim(index)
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

    def _claim(self, index: int) -> torch.device:
        torch.get_device_module(self.kind).set_device(index)
        return torch.device(self.kind, index)

    def name(self) -> str:
        return torch.get_device_module(self.kind).get_device_name(self.torch)

    def native_precisions(self) -> list[str]:
        """What the hardware computes at full speed, the best for training first."""
        bf16 = torch.get_device_module(self.kind).is_bf16_supported(including_emulation=False)
        return ["bf16", "fp16", "fp32"] if bf16 else ["fp16", "fp32"]

    def can_compile(self) -> bool:
        return find_spec("triton") is not None

    def used_memory(self) -> int:
        return torch.get_device_module(self.kind).memory_reserved(self.torch)

    def free_memory(self) -> int:
        return torch.get_device_module(self.kind).mem_get_info(self.torch)[0]

    def release_memory(self) -> None:
        gc.collect()
        torch.get_device_module(self.kind).empty_cache()

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy from the host without waiting for the device's queue."""
        return tensor.to(self.torch)


class Cuda(Device):
    """NVIDIA, and AMD under ROCm."""

    kind = "cuda"
    flex_attention = True
    fused_optimizer = True
    compile_repaid_at = 1e17

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self.torch, non_blocking=True)


class Xpu(Device):
    kind = "xpu"


class Mps(Device):
    kind = "mps"
    micro_batch_tokens = 4096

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


class Cpu(Device):
    kind = "cpu"
    micro_batch_tokens = 1024
    fused_optimizer = True
    compile_repaid_at = 2e14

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

    def used_memory(self) -> int:
        return host.used_memory()

    def free_memory(self) -> int:
        return host.free_memory()

    def release_memory(self) -> None:
        gc.collect()
        host.release_freed_pages()


BRANDS: dict[str, type[Device]] = {brand.kind: brand for brand in (Cuda, Xpu, Mps, Cpu)}


def open_device(kind: str = "auto", precision: str = "auto", index: int = 0) -> Device:
    if kind == "auto":
        kind = next(name for name, brand in BRANDS.items() if brand.present())
    elif not BRANDS[kind].present():
        raise SettingError(
            f"device: there is no {kind} device here, or torch {torch.__version__} was built without it. "
            "Use --device cpu, or leave the setting out."
        )
    return BRANDS[kind](precision, index)


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and ("out of memory" in text or "can't allocate memory" in text)
    )
