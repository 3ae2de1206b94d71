"""Settings of the methods that learn from preferences and rewards."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from tunery.settings.base import Function, Many, Named, Section
from tunery.settings.methods import REWARDED
from tunery.settings.scopes import Adjustable, Always, ByMethod, InChat, Needs, OfLearning

Share = Annotated[float, Field(ge=0, le=1)]


class Reward(Section):
    path: Named
    """A function, a metric's name, or a classifier or reward model: a hub id, a folder or a run folder."""
    label: str | None = None
    """The classifier's label whose probability is the reward."""
    weight: float = 1.0
    """What the reward is multiplied by in the total."""
    name: str | None = None
    """Its name in the metrics. Default: the function's, the label's or the model's."""


def _as_reward(value: object) -> Any:
    return value if isinstance(value, Reward | dict) else {"path": value}


class Rollout(Section):
    size: PositiveInt | None = None
    """Completions sampled at a time. Default: the fewest batches of whole groups."""
    group: PositiveInt | None = None
    """Completions of each prompt. Default: 8 for grpo, else 1."""
    passes: PositiveInt | None = None
    """How often each completion is trained on. Default: 2 for ppo and nlpo, else 1."""
    temperature: PositiveFloat = 1.0
    """The temperature at which completions are sampled and scored."""
    resample: NonNegativeInt = 0
    """How many more times a group is sampled while its rewards are all equal."""


class Kl(Section):
    coefficient: NonNegativeFloat | None = None
    """The weight of the KL penalty. Default: 0.04 with a reward model or a target, else 0."""
    target: PositiveFloat | None = None
    """The KL per token that the coefficient is adapted to hold. Default: the coefficient is fixed."""


class Critic(Section):
    weight: NonNegativeFloat = 0.5
    """The weight of the value loss."""
    clip: Annotated[PositiveFloat, Needs.METHOD | Needs.REUSE] = 0.2
    """How far ppo and nlpo let a value move on one rollout."""
    gamma: Share = 1.0
    """The discount on each token's delay."""
    lam: Share = 0.95
    """GAE's lambda: 0 trusts the critic, 1 the rewards alone."""


class Nlpo(Section):
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The share of the delayed policy's probability that stays allowed."""
    min_tokens: PositiveInt = 100
    """The fewest tokens that stay allowed."""
    refresh: PositiveInt = 5
    """Rollouts between copies of the policy into the delayed one."""


class Trpo(Section):
    max_kl: PositiveFloat = 0.1
    """The most that one update may move the policy, in KL per token."""
    iterations: PositiveInt = 2
    """Conjugate gradient steps in an update."""
    damping: PositiveFloat = 0.1
    """What is added to the diagonal of the Fisher matrix."""
    fisher_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    """The share of a batch's completions from which the Fisher matrix is estimated."""


EARLIER_DEFAULTS = {
    "kl.coefficient": 0.04,
    "trpo.iterations": 10,
    "trpo.max_kl": 0.01,
    "trpo.fisher_share": 1.0,
}
"""What the runs of earlier releases record for these keys, where their command left them open."""


class EpisodeSettings(Section):
    tools: Always[InChat[Adjustable[Many[Function]]]] = []
    """Typed functions with docstrings, which the model may call. They run with your rights."""
    environment: Always[InChat[Adjustable[Function | None]]] = None
    """A class with one instance for each episode: reset, get_reward, respond, and tools as other methods."""
    max_turns: Annotated[InChat[Adjustable[PositiveInt]], Needs.EPISODES] = 8
    """The most answers that the model gives in an episode."""
    tool_timeout: Annotated[InChat[Adjustable[PositiveFloat]], Needs.EPISODES] = 60.0
    """Seconds for a tool's call, whose time-out the model is told of; an environment's stops the run."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)


class RewardSettings(EpisodeSettings):
    beta: ByMethod[OfLearning[PositiveFloat]] = 0.1
    """How closely dpo and kto hold the model to its start; orpo's weight of the odds; simpo's scale, 2."""
    desirable_weight: ByMethod[OfLearning[PositiveFloat]] = 1.0
    """What kto multiplies a desirable answer's loss by."""
    undesirable_weight: ByMethod[OfLearning[PositiveFloat]] = 1.0
    """What kto multiplies an undesirable answer's loss by."""
    simpo_gamma: ByMethod[OfLearning[NonNegativeFloat]] = 1.0
    """The margin by which simpo wants the chosen answer to outscore the rejected one."""
    rewards: Always[Adjustable[Many[Annotated[Reward, BeforeValidator(_as_reward)]]]] = []
    """What scores completions: functions, metrics or models, each alone or as {path, label, weight, name}."""
    rollout: ByMethod[OfLearning[Rollout]] = Rollout()
    kl: ByMethod[OfLearning[Kl]] = Kl()
    ratio_clip: Annotated[OfLearning[PositiveFloat], Needs.METHOD | Needs.REUSE] = 0.2
    """How far from 1 ppo, nlpo and grpo let a token's probability ratio count."""
    advantage: ByMethod[OfLearning[Literal["normalized", "unnormalized", "leave_one_out"]]] = "normalized"
    """How grpo compares a reward with the rest of its group."""
    critic: ByMethod[OfLearning[Critic]] = Critic()
    nlpo: ByMethod[OfLearning[Nlpo]] = Nlpo()
    trpo: ByMethod[OfLearning[Trpo]] = Trpo()

    @model_validator(mode="before")
    @classmethod
    def _simpos_beta(cls, values: object) -> Any:
        """It scales a mean over tokens, where DPO's scales a sum. At 0.1, the loss could hardly fall."""
        is_simpo = isinstance(values, dict) and values.get("method") == "simpo"
        return {"beta": 2.0, **values} if isinstance(values, dict) and is_simpo else values

    @field_validator("kl", mode="before")
    @classmethod
    def _bare_coefficient(cls, value: object) -> Any:
        return {"coefficient": value} if isinstance(value, str | int | float) else value

    @model_validator(mode="after")
    def _rewards_suit_the_method(self) -> Self:
        method = getattr(self, "method", None)
        if method in REWARDED and not (self.rewards or self.environment):
            raise ValueError(f"{method} needs something to score completions: add --rewards file.py:name")
        if self.rewards and method not in (None, *REWARDED):
            raise ValueError(f"{method} does not use rewards: set method to one of {', '.join(REWARDED)}")
        if self.has_episodes and method not in (None, *REWARDED):
            raise ValueError(
                f"{method} runs no tools or environment: set method to one of {', '.join(REWARDED)}. "
                "To train on calls that are written out, put the tools' schemas in a `tools` column"
            )
        if self.kl.target and self.kl.coefficient == 0:
            raise ValueError("kl.target scales kl.coefficient, which must then be above 0")
        return self
