"""Settings that decide only how fast a recipe runs."""

from typing import Annotated, Literal

from pydantic import ByteSize, PositiveInt, field_validator

from tunery.settings.base import Section
from tunery.settings.scopes import Adjustable, Always, InTraining, Needs


class Hardware(Section):
    device: Always[Adjustable[Literal["auto", "cpu", "cuda", "mps", "xpu", "xla"]]] = "auto"
    """The device type. ROCm is cuda, and a TPU is xla."""
    devices: InTraining[Adjustable[PositiveInt]] = 1
    """How many processes to start on this node, with one device each."""
    shard: Annotated[Adjustable[bool | None], Needs.TRAINING | Needs.PROCESSES] = None
    """Shard the weights and optimizer state over the processes (FSDP). Default: if they do not fit."""
    precision: Always[Adjustable[Literal["auto", "fp32", "bf16", "fp16"]]] = "auto"
    """The compute precision. Trained weights are kept in float32."""
    memory: InTraining[Adjustable[ByteSize | None]] = None
    """A memory limit for each process, such as 6GB. Default: the available memory."""
    packing: Always[Adjustable[bool]] = True
    """Train without padding."""
    share_prefixes: Always[Adjustable[bool]] = True
    """Compute a prefix that several examples share only once."""
    micro_batch_tokens: Always[Adjustable[PositiveInt | None]] = None
    """The most tokens in a micro-batch. It changes speed and memory only. Default: planned."""
    compile: Always[Adjustable[bool | None]] = None
    """Use torch.compile; false turns off CUDA graphs too. Default: on a GPU, if the run is long enough."""

    @field_validator("memory")
    @classmethod
    def _has_unit(cls, value: int | None) -> int | None:
        if value is not None and value < 100_000:
            raise ValueError("needs a unit, as in 6GB")
        return value
