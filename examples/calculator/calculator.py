"""A calculator, the reward for using it well, and generated data. Run this file to write the data.

The supervised chats are a poor teacher's: four in ten use the calculator, and the rest guess. The rows for RL
have only the right number, from which the model has to find out that guessing does not pay.
"""

import json
import operator
import random
import re
from pathlib import Path

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(expression: str) -> str:
    """Work out a sum.

    Args:
        expression: Two whole numbers with one of + - * / between them.
    """
    # The model writes this text, so it is parsed, and never given to eval().
    if not (found := re.fullmatch(r"\s*(\d{1,9})\s*([-+*/])\s*(\d{1,9})\s*", expression)):
        raise ValueError("write it like 12*34")
    return f"{OPERATIONS[found[2]](int(found[1]), int(found[3])):.8g}"


def correct(completions, result):
    return [float(text.strip() == str(right)) for text, right in zip(completions, result, strict=True)]


PROBLEMS = {
    "+": [
        "{name} has {a} {things} and finds {b} more. How many now?",
        "{name} sold {a} {things} in May and {b} in June. How many in all?",
    ],
    "-": [
        "{name} has {a} {things} and loses {b}. How many are left?",
        "{name} gave away {b} of {a} {things}. How many remain?",
    ],
    "*": [
        "{name} has {a} boxes of {b} {things} each. How many {things}?",
        "{name} makes {a} {things} a day for {b} days. How many is that?",
    ],
    "/": [
        "{name} shares {a} {things} among {b} friends. How many does each get?",
        "{name} packs {a} {things}, {b} to a bag. How many bags?",
    ],
}
NAMES = ["Ann", "Ben", "Eva", "Joe", "Kim", "Leo", "Mia", "Sam"]
THINGS = ["apples", "books", "cards", "coins", "eggs", "pens", "shells", "toys"]


def questions(chance):
    """Endless questions, each with its sum. No two have the same sum."""
    seen = set()
    while True:
        sign, b = chance.choice([*OPERATIONS]), chance.randint(12, 39)
        a = b * chance.randint(11, 49) if sign == "/" else chance.randint(101, 999)
        if (expression := f"{a}{sign}{b}") not in seen:
            seen.add(expression)
            words = {"name": chance.choice(NAMES), "things": chance.choice(THINGS)}
            yield chance.choice(PROBLEMS[sign]).format(a=a, b=b, **words), expression


def worked(question, expression, chance):
    asked, result = {"role": "user", "content": question}, calculate(expression)
    if chance.random() >= 0.4:
        return [asked, {"role": "assistant", "content": str(round(int(result), -1))}]
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [asked, calling, {"role": "tool", "content": result}, {"role": "assistant", "content": result}]


def write(folder):
    from transformers.utils import get_json_schema

    chance, tools = random.Random(0), [get_json_schema(calculate)]
    problems = questions(chance)
    files = {"chats": [{"messages": worked(*next(problems), chance), "tools": tools} for _ in range(256)]}
    for name, count in {"test": 200, "dev": 64, "train": 1000}.items():
        asked = (next(problems) for _ in range(count))
        files[name] = [{"prompt": text, "result": int(calculate(expression))} for text, expression in asked]
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")


if __name__ == "__main__":
    write(Path("runs/calculator-data"))
