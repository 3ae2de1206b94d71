"""Settings of the methods that learn from preferences and rewards."""

from tunery.settings.base import Section


class RewardSettings(Section):
    pass
