"""Networks whose LM head we run ourselves: at targets only, and fused with the loss where it allows."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from tunery.models.batch import Batch
from tunery.models.kernels.head import Squash
from tunery.models.networks.network import LanguageNetwork
from tunery.models.networks.predictions import Predictions

_CAPS = "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap"


class HeadedNetwork(LanguageNetwork):
    def run_padded(self, batch: Batch) -> Any:
        """The output of the whole `transformers` model."""
        raise NotImplementedError

    def predict_padded(self, batch: Batch) -> tuple[Predictions, Any]:
        """Also the model's output, in which a backend with `fused_head` leaves only a token's logits."""
        # Not `output_hidden_states`, which leaves hooks in the blocks that the compiler cannot trace.
        seen: list[Tensor] = []

        def note(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor | None:
            seen.append(inputs[0])
            return inputs[0][:, :1].detach() if self.backend.fused_head else None

        with (self.stock.get_output_embeddings() or nn.Identity()).register_forward_pre_hook(note):
            output = self.run_padded(batch)
        where = batch.padded_places(shift=1)
        if self.backend.fused_head:
            return self.predict_from(seen[-1][where], batch.labels), output
        logits = output.logits[where]
        hidden = seen[-1][where] if seen else logits[:, :0]
        return Predictions(hidden, batch.labels, logits.__getitem__, logits.shape[1]), output

    def predict_from(self, hidden: Tensor, labels: Tensor) -> Predictions:
        """`hidden` is the head's input at each target."""
        layer = self.stock.get_output_embeddings()
        fused: Callable[[float], Tensor] | None = None
        if type(layer) is nn.Linear and layer.bias is None:
            fused = partial(self._fused, hidden, layer.weight, labels)
        vocabulary = self.stock.config.get_text_config().vocab_size
        return Predictions(hidden, labels, lambda targets: self.head(hidden[targets]), vocabulary, fused)

    def _fused(self, hidden: Tensor, weight: nn.Parameter, labels: Tensor, temperature: float) -> Tensor:
        gradient = self.master_of[weight].grad if weight in self.master_of else None
        return self.backend.head(self.device)(hidden, weight, labels, self.squash.at(temperature), gradient)

    @cached_property
    def squash(self) -> Squash:
        config = self.stock.config.get_text_config()

        def setting(*names: str) -> Any:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1) / (setting("logits_scaling") or 1)
        return Squash(scale, setting(*_CAPS))

    def head(self, hidden: Tensor) -> Tensor:
        """Hidden states to logits."""
        return self.squash(self.stock.get_output_embeddings()(hidden))

    @torch.no_grad()
    def check_head(self, batch: Batch) -> None:
        """Raise unless all that the model does to its LM head's output is `squash`.

        The head's output is replaced with a wide ramp: a soft cap hardly changes the guard's own losses.
        """
        ramps: list[Tensor] = []

        def ramp(_: nn.Module, __: object, logits: Tensor) -> Tensor:
            values = torch.linspace(-100, 100, logits.shape[-1], device=logits.device)
            ramps.append(values.expand(logits.shape))
            return ramps[-1].clone()

        with (self.stock.get_output_embeddings() or nn.Identity()).register_forward_hook(ramp):
            found = self.run_padded(batch).logits
        if len(ramps) != 1:
            raise NotImplementedError("the model's logits do not come from one LM head")
        expected = self.squash(ramps[0])
        if found.shape != expected.shape or not torch.allclose(found.float(), expected, 1e-4, 1e-4):
            raise NotImplementedError("the model post-processes its logits in an unknown way")
