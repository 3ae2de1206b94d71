"""The tasks on which the defaults are chosen, and those that are kept out of that choice.

Every reward runs from 0 to 1. The rows are generated, and short, so that a run takes minutes on one core.
"""
# ruff: noqa: SIM905

import random
import re
from collections.abc import Callable
from dataclasses import dataclass

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"

PEOPLE = "Anna Ben Clara David Emma Frank Grace Henry Irene Jack Karen Leo Maria Noah Olivia Paul".split()
VERBS = "saw found bought wanted drew lost described remembered carried chose made took".split()
THINGS = "apple book chair door egg flag glove hat island jar key lamp map nail oven pen ring".split()
COLOURS = "red blue green yellow black white brown pink purple orange grey gold".split()
FAMILY = "mother father sister brother son daughter wife husband friend baby child family".split()


@dataclass(frozen=True)
class Task:
    model: str
    row: Callable[[random.Random], dict]
    reward: Callable | None = None
    score: str = "reward"
    tokens: int = 8
    held_out: bool = False

    def rows(self, count: int) -> list[dict]:
        """No two are the same, so those that are evaluated on were never trained on."""
        chance = random.Random(0)
        rows = [self.row(chance) for _ in range(20 * count)]
        return list({row.get("prompt") or row["text"]: row for row in rows}.values())[:count]


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def opening(chance: random.Random) -> dict:
    first, second = chance.sample(PEOPLE, 2)
    return {"text": f"{first} and {second} {chance.choice(VERBS)}"}


def capitals(completions):
    """A reward on form: the share of words that are in capitals, of at least four."""
    return [
        sum(len(w) > 1 and w.isupper() for w in found) / max(4, len(found))
        for found in map(words, completions)
    ]


def numbers(completions):
    """A reward on form: the share of words that are numbers, of at least four."""
    return [sum(map(str.isdigit, found)) / max(4, len(found)) for found in map(words, completions)]


def colour(completions):
    """A reward on content, all or nothing."""
    return [float(any(word.lower() in COLOURS for word in words(text))) for text in completions]


def family(completions):
    """A reward on content, all or nothing."""
    return [float(any(word.lower() in FAMILY for word in words(text))) for text in completions]


def smaller(chance: random.Random) -> dict:
    a, b = chance.sample(range(10, 100), 2)
    return {"text": f"Of {a} and {b}, the smaller number is", "right": str(min(a, b))}


def owner(chance: random.Random) -> dict:
    people, things, asked = chance.sample(PEOPLE, 2), chance.sample(THINGS, 2), chance.randrange(2)
    facts = " ".join(f"{person} has the {thing}." for person, thing in zip(people, things, strict=True))
    return {"text": f"{facts} The {things[asked]} is with", "right": people[asked]}


def correct(completions, right):
    """A checkable answer: the first word."""
    return [float(words(text)[:1] == [word]) for text, word in zip(completions, right, strict=True)]


def record(chance: random.Random) -> dict:
    person, shade, thing, count = *map(chance.choice, (PEOPLE, COLOURS, THINGS)), chance.randrange(2, 10)
    return {
        "prompt": f"{person} {chance.choice(VERBS)} {count} {shade} {thing}s.",
        "completion": f"{thing.upper()};{count + 1};{person[0]};{shade}",
    }


def label(chance: random.Random) -> dict:
    person, shade, thing = map(chance.choice, (PEOPLE, COLOURS, THINGS))
    return {
        "prompt": f"{person} has the {shade} {thing}.",
        "completion": f"{thing.title()} ({shade}): {person.upper()}",
    }


def prefer_smaller(chance: random.Random) -> dict:
    """The two answers are equally likely on the whole, so only the prompt tells them apart."""
    a, b = chance.sample(range(10, 100), 2)
    return {"prompt": f"{a} or {b}?", "chosen": f"{min(a, b)}.", "rejected": f"{max(a, b)}."}


def prefer_second(chance: random.Random) -> dict:
    a, b, c = chance.sample(THINGS, 3)
    return {"prompt": f"{a}, {b} or {c}?", "chosen": f"The {b}.", "rejected": f"The {chance.choice((a, c))}."}


TASKS = {
    "numbers": Task(GPT2, opening, numbers),
    "family": Task(GPT2, opening, family),
    "smaller": Task(SMOL, smaller, correct, tokens=4),
    "record": Task(SMOL, record, score="loss"),
    "prefer-smaller": Task(SMOL, prefer_smaller, score="loss"),
    "capitals": Task(GPT2, opening, capitals, held_out=True),
    "colour": Task(SMOL, opening, colour, held_out=True),
    "owner": Task(GPT2, owner, correct, tokens=2, held_out=True),
    "label": Task(GPT2, label, score="loss", held_out=True),
    "prefer-second": Task(GPT2, prefer_second, score="loss", held_out=True),
}
