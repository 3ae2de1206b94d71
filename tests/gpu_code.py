"""The GPU's code on a CPU: the reference attention kernel, and graphs that replay recorded operators."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tunery.devices.accelerators import Cpu

_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Recording(TorchDispatchMode):
    """As in a CUDA graph, tensors keep their memory, and numbers from the host are frozen."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        masked = any(x.dtype == torch.bool for x in tree_leaves(args[1:]) if torch.is_tensor(x))
        if _READS_BACK & set(operator.tags) and (operator is not torch.ops.aten.index.Tensor or masked):
            raise RuntimeError(f"{operator} reads a value back")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append(
                tree_map_only(torch.Tensor, lambda x: x.data, (operator, args, kwargs or {}, result))
            )
        return result

    def replay(self):
        with torch.no_grad():
            for operator, args, kwargs, result in self.calls:
                for kept, new in zip(
                    tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True
                ):
                    if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                        kept.copy_(new)

    def launches(self):
        """Each operator, with its scalar arguments and the shapes of its tensors."""
        return tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), [call[:3] for call in self.calls])


class Recorder:
    def rehearse(self, work):
        work()

    def record(self, work):
        with Recording() as recording:
            result = work()
        return result, recording.replay


def run_gpu_code(patch):
    """From here on, even the shortest run takes the GPU's layout, head, graphs and sampler."""
    patch.setattr("tunery.run.learner.memory._STEPS_THAT_REPAY_CAPTURE", 0)
    patch.setattr(Cpu, "attentions", lambda *_: ["looped", "blockwise"])
    patch.setattr(Cpu, "launch_bound_below", float("inf"))
    patch.setattr(Cpu, "capture", lambda _: Recorder())
