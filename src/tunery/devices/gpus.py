"""GPUs that a job can be planned for by name, with the figures of NVIDIA's data sheets."""

import re
from dataclasses import dataclass

from tunery.core.errors import SettingError


@dataclass(frozen=True)
class Gpu:
    name: str
    gigabytes: int
    bandwidth: int
    """Of its memory, in GB/s."""
    teraflops: float
    """Dense, in 16 bits, summed in float32."""
    float32_teraflops: float
    link: int
    """To the others in its node, in GB/s each way: NVLink, or else PCIe."""
    bf16: bool = True


GPUS = (
    Gpu("T4", 16, 320, 65, 8.1, 16, bf16=False),
    Gpu("L4", 24, 300, 121, 30.3, 32),
    Gpu("RTX 4090", 24, 1008, 165, 82.6, 32),
    Gpu("A100 80GB", 80, 2039, 312, 19.5, 300),
    Gpu("A100 40GB", 40, 1555, 312, 19.5, 300),
    Gpu("H100", 80, 3350, 989, 67, 450),
    Gpu("H200", 141, 4800, 989, 67, 450),
    Gpu("B200", 180, 8000, 2250, 75, 900),
)
_MOST = 4096
_COUNT = re.compile(r"^(?!4090)(\d{1,5})\s*[x×*\s]|(?<!rt)[x×*:]\s*(\d{1,5})$")
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\d?e?|gpus?|[\s_-]")


def devices_in(text: str | None) -> dict[str, int]:
    """The setting that a text such as 8xH100 implies. Another tool's batch is for each of those devices."""
    return {"devices": find_gpus(str(text))[1]} if text and _COUNT.search(str(text).strip().lower()) else {}


def find_gpus(text: str, count: int = 1) -> tuple[Gpu, int]:
    """From a text such as H100, 8xH100, "a100-40gb x 2" or H100:8. `count` is for one that gives none."""
    name = text.strip().lower()
    if found := _COUNT.search(name):
        name, count = _COUNT.sub("", name, 1), int(next(filter(None, found.groups())))
    name = _NOISE.sub("", name).removesuffix("s")
    for gpu in GPUS:
        model = _NOISE.sub("", gpu.name.lower()).removesuffix(f"{gpu.gigabytes}gb")
        if re.fullmatch(f"{model}({gpu.gigabytes}(gi?b?)?)?", name) and 0 < count <= _MOST:
            return gpu, count
    raise SettingError(
        f"--on takes one of {', '.join(gpu.name for gpu in GPUS)}, or up to {_MOST} of one as in 8xH100, and "
        f"not '{text:.60}'. For another card, name the nearest that is no smaller, and give its --memory."
    )
