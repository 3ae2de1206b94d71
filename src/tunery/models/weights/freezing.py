"""Freezing parameters by name, and unfreezing them on a schedule."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from tunery.core.console import notice, warn
from tunery.core.errors import SettingError
from tunery.models.loading.senses import Sight, other_senses, projectors, resting
from tunery.settings.optimizing import Optimizing


def freeze(model: nn.Module, settings: Optimizing, sight: Sight) -> None:
    """Freeze what never trains. What is unfrozen later needs its master and its memory from the start."""
    for layer in resting(model, sight).values():  # unused, they would still decay and fill the optimizer
        layer.requires_grad_(False)
    if sight is not Sight.NONE:
        _check_sight(model, settings, sight)
    for pattern in settings.freeze:
        if not any(parameter.requires_grad for parameter in _matching(model, [pattern], "freeze")):
            warn(f"freeze: '{pattern}' does nothing, as those weights do not train anyway.")
    if settings.freeze and not {p for p in model.parameters() if p.requires_grad} - _frozen(
        model, settings, 1
    ):
        raise SettingError("freeze leaves no parameter to train at the first step. Name fewer layers.")
    for parameter in _frozen(model, settings, max(settings.unfreeze, default=0)):
        parameter.requires_grad_(False)


def _check_sight(model: nn.Module, settings: Optimizing, sight: Sight) -> None:
    """An adapter holds only the layers that were named, or that trained when it was made."""
    projector = {p for layer in projectors(model).values() for p in layer.parameters()}
    tower = {p for layer in other_senses(model).values() for p in layer.parameters()} - projector
    remedy = "Leave out lora.targets, or start a new adapter on the merged model instead of continuing one."
    adapted = hasattr(model, "peft_config")
    if adapted and sight is Sight.TOWER and not any(p.requires_grad for p in tower):
        raise SettingError(f"train_vision: the adapter has no layer in the vision encoder. {remedy}")
    if adapted and projector and not any(p.requires_grad for p in projector):
        notice(f"The projector does not train, as the adapter has no layer in it. {remedy}")
    for patterns in settings.unfreeze.values() if sight is Sight.PROJECTOR else ():
        for pattern in patterns:
            if _matching(model, [pattern], "unfreeze") <= tower:
                raise SettingError(f"unfreeze: '{pattern}' is in the vision encoder. Add --train-vision.")


def thaw(model: nn.Module, trained: Iterable[nn.Parameter], settings: Optimizing, step: int) -> None:
    """Of the weights that train at some point, let those train whose step has come."""
    if settings.unfreeze:
        frozen = _frozen(model, settings, step)
        for parameter in trained:
            parameter.requires_grad_(parameter not in frozen)


def _frozen(model: nn.Module, settings: Optimizing, step: int) -> set[nn.Parameter]:
    frozen = _matching(model, settings.freeze, "freeze")
    for start, patterns in settings.unfreeze.items():
        thawed = _matching(model, patterns, "unfreeze")
        frozen -= thawed if step >= start else set()
    return frozen


def _matching(model: nn.Module, patterns: list[str], setting: str) -> set[nn.Parameter]:
    """A pattern matches whole dotted parts of a name, so `h.1` does not match `h.10`."""
    named = list(model.named_parameters(remove_duplicate=False)) if patterns else []
    found: set[nn.Parameter] = set()
    for pattern in patterns:
        matches = {parameter for name, parameter in named if fnmatchcase(f".{name}.", f"*.{pattern}.*")}
        if not matches:
            examples = ", ".join(name for name, _ in (named[0], named[len(named) // 2], named[-1]))
            raise SettingError(f"{setting}: no parameter matches '{pattern}'. Names look like {examples}.")
        found |= matches
    return found
