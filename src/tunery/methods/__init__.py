"""What is learned: each method is a feed and an objective."""

from tunery.methods.base import Method
from tunery.methods.sft import Sft

METHODS: dict[str, type[Method]] = {"sft": Sft}
