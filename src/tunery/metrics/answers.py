"""Metrics that judge an answer as a whole. Each input counts once, against the best of its references."""

import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NoReturn

from tunery.core.errors import SettingError
from tunery.core.metric import Metric, Record
from tunery.core.types import Numbers

_FINAL = re.compile(r"####[ \t]*(?:\$?(-?(?:\d[\d,]*)?\.?\d+)(?![\w/:])(?!\.\d|,\d)|(.*))")
_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?|-?\.\d+")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


def said(text: str) -> str:
    """`text` without the reasoning before it."""
    return text.rpartition("</think>")[2].strip()


def texts(record: Record) -> tuple[str, list[str]]:
    """The answer and its references. A row that repeats an earlier one's prompt has none."""
    references = [] if record.get("repeat") else record["references"]
    return said(record["answer"]), [said(reference) for reference in references]


def share(sums: Numbers) -> float:
    return float(sums[0] / sums[1]) if sums[1] else float("nan")


def best_of_references(score: Callable[[str, str], float]) -> Metric:
    def statistics(records: Sequence[Record]) -> list[tuple[float, int]]:
        return [
            (max(score(answer, reference) for reference in references), 1) if references else (0, 0)
            for answer, references in map(texts, records)
        ]

    return Metric(statistics, share, generates=True, mean=True)


def _of_each_input(count: Callable[[Record], tuple[float, float]]) -> Metric:
    def statistics(records: Sequence[Record]) -> list[tuple[float, float]]:
        return [(0, 0) if record.get("repeat") else count(record) for record in records]

    return Metric(statistics, share, generates=True, mean=True)


def exact_match(answer_pattern: str | None) -> Metric:
    try:
        pattern = re.compile(answer_pattern) if answer_pattern else None
    except re.error as error:
        raise SettingError(
            f"eval.answer_pattern: '{answer_pattern}' is not a regular expression: {error}."
        ) from error

    def pick(text: str) -> str | Decimal | None:
        # The first '####' ends a solution. A user's pattern may also match the working, so its last counts.
        matches = list(pattern.finditer(text))[-1:] if pattern else list(_FINAL.finditer(text))[:1]
        for match in matches:
            return _as_value(next((group for group in match.groups() if group is not None), match.group()))
        return None

    def score(answer: str, reference: str) -> float:
        expected = pick(reference)
        if expected is None and pattern is None:
            return answer == reference
        return pick(answer) == (_as_value(reference) if expected is None else expected)

    return best_of_references(score)


def _as_value(text: str) -> str | Decimal:
    text = text.strip()
    return Decimal(text.replace(",", "")) if _NUMBER.fullmatch(text) else text


def token_f1() -> Metric:
    """As in SQuAD: over words, without case, punctuation or English articles."""

    def words(text: str) -> Counter[str]:
        return Counter(w for w in text.lower().translate(_PUNCTUATION).split() if w not in ("a", "an", "the"))

    def score(answer: str, reference: str) -> float:
        found, expected = words(answer), words(reference)
        total = found.total() + expected.total()
        return 2 * (found & expected).total() / total if total else 1.0

    return best_of_references(score)


def distinct(n: int) -> Metric:
    """The share of all the answers' word n-grams that are new. It remembers those that it has seen."""
    seen: set[int] = set()

    def count(record: Record) -> tuple[float, float]:
        words, before = said(record["answer"]).split(), len(seen)
        grams = [hash(tuple(words[start : start + n])) for start in range(len(words) - n + 1)]
        seen.update(grams)
        return len(seen) - before, len(grams)

    return replace(_of_each_input(count), value=lambda sums: share(sums) if sums[1] else 0.0, mean=False)


def valid_json() -> Metric:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    def count(record: Record) -> tuple[float, float]:
        try:
            json.loads(said(record["answer"]), parse_constant=refuse)
        except (ValueError, RecursionError):
            return 0, 1
        return 1, 1

    return _of_each_input(count)


def tool_call_match() -> Metric:
    """Where the reference calls tools: whether the answer makes the same calls, in any order."""

    def count(record: Record) -> tuple[float, float]:
        answer, references = texts(record)
        expected = [Counter(_calls(text)) for text in (json.dumps(record.get("tool_calls")), *references)]
        if not any(expected):
            return 0, 0
        # A reference is the template's own rendering, which covers the templates that do not write JSON.
        return Counter(_calls(answer)) in filter(None, expected) or answer in references, 1

    return _of_each_input(count)


def _calls(text: str) -> Iterator[str]:
    """Each JSON object in `text` that has a name and arguments, in a form that compares."""
    decoder, end = json.JSONDecoder(parse_int=Decimal, parse_float=Decimal), 0
    for brace in re.finditer("{", text):
        if brace.start() < end:
            continue
        try:
            call, stop = decoder.raw_decode(text, brace.start())
            arguments = call.get("arguments", call.get("parameters"))
            if "name" in call and arguments is not None:
                arguments = decoder.decode(arguments) if isinstance(arguments, str) else arguments
                end = stop
                yield json.dumps(
                    [call["name"], arguments], sort_keys=True, default=lambda n: [str(n.normalize())]
                )
        except (ValueError, ArithmeticError, RecursionError):
            continue
