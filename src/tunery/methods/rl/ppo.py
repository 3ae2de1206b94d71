"""Proximal Policy Optimization (Schulman et al., 2017, arXiv:1707.06347), equations 7 and 9.

As in Ziegler et al. (2019), each token pays a KL penalty and the critic is a head on the policy's own
layers. We also centre a rollout's rewards, clip the value loss, and give no entropy bonus: the penalty
does that job.

Try: tunery train examples/sentiment-ppo.yaml
"""

from tunery.methods.rl import critic
from tunery.methods.rl.losses import Noted, TokenLosses, clipped_surrogate, clipped_value_loss
from tunery.methods.rl.method import rl_method
from tunery.methods.rl.policy import Algorithm, Policy
from tunery.models.batch import Batch
from tunery.models.networks.network import LanguageNetwork


def _losses(policy: Policy, network: LanguageNetwork, batch: Batch) -> TokenLosses:
    settings, predictions, noted = policy.settings, network.predict(batch), Noted.of(batch)
    if policy.mask:  # the ratio is that of the policy that samples
        new, old = policy.mask.logprobs(network, batch, predictions), noted.masked
    else:
        new, old = predictions.logprobs(policy.temperature), noted.logprobs
    surrogate, clipped = clipped_surrogate(new, old, noted.advantages, settings.ratio_clip)
    values = critic.values(network, predictions.hidden)
    value = clipped_value_loss(values, noted.values, noted.returns, settings.critic.clip)
    return surrogate + settings.critic.weight * value, {"value_loss": value, "clip_fraction": clipped}


PPO = Algorithm(measure=critic.measure, credit=critic.credit, losses=_losses, critic=True, passes=2)
METHOD = rl_method(PPO, "critic", "critic.clip", "ratio_clip")
