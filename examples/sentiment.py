"""The data of the sentiment recipes: short reviews, generated from model-written phrases."""

import random
from itertools import product

SUBJECTS = """
album app bakery bar battery book breakfast burger cable cafe camera case charger coffee concert delivery
dessert dinner ending film game headset hotel keyboard laptop lunch menu movie museum music novel phone pizza
play plot printer restaurant room salad screen script sequel series service show soup speaker steak story tour
"""
VERBS = ["was", "is", "seemed", "felt", "looked"]
GOOD = ["excellent", "a real pleasure", "better than I expected", "wonderful", "very good", "just right"]
BAD = ["terrible", "a waste of money", "worse than I expected", "awful", "very poor", "a big letdown"]
AFTER_GOOD = [
    ", and I would recommend it.",
    " from start to finish.",
    ", so I told my friends.",
    " for the price.",
]
AFTER_BAD = [
    ", and I want my money back.",
    " from start to finish.",
    ", so I left a complaint.",
    " for the price.",
]


def reviews():
    """1,000 sentences, about half of them positive. The prompt is the first three words, and none repeats."""
    draw = random.Random(0)
    for opening in product(["The", "This", "That", "Their"], SUBJECTS.split(), VERBS):
        verdicts, endings = draw.choice([(GOOD, AFTER_GOOD), (BAD, AFTER_BAD)])
        yield {"prompt": " ".join(opening), "completion": f" {draw.choice(verdicts)}{draw.choice(endings)}"}
