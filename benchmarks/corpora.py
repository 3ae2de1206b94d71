"""The benchmarks' data: rows from the hub, and generated tool calls."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

_LLMBAR = ["natural", "adver-neighbor", "adver-GPTInst", "adver-GPTOut", "adver-manual"]


def _load(*name: str, **options: str):
    import datasets

    return datasets.load_dataset(*name, **options)


def gsm8k(count: int | None = None, split: str = "train") -> list[dict]:
    return _load("openai/gsm8k", "main", split=split).to_list()[:count]


def mrpc(count: int) -> list[dict]:
    return _load("nyu-mll/glue", "mrpc", split="train").take(count).to_list()


def banking77(count: int) -> list[dict]:
    """Customers' questions, each under a system prompt that lists the 77 intents."""
    data = _load("legacy-datasets/banking77", split="train")
    intents = data.features["label"].names
    system = "Answer with the customer's intent, one of: " + ", ".join(sorted(intents))
    return [
        {"messages": chat(system=system, user=row["text"], assistant=intents[row["label"]])}
        for row in data.take(count)
    ]


def llmbar(count: int) -> list[dict]:
    """LLMBar's preference pairs, from RewardBench. Shuffled once, as its subsets differ in length."""
    rows = _load("allenai/reward-bench", split="filtered").to_list()
    pairs = [row for subset in _LLMBAR for row in rows if row["subset"] == f"llmbar-{subset}"]
    random.Random(0).shuffle(pairs)
    return [
        {"prompt": chat(user=pair["prompt"])}
        | {key: chat(assistant=pair[key]) for key in ("chosen", "rejected")}
        for pair in pairs[:count]
    ]


def shakespeare() -> str:
    return _load("karpathy/tiny_shakespeare", revision="refs/convert/parquet", split="train")[0]["text"]


def chat(**turns: str) -> list[dict]:
    return [{"role": role, "content": text} for role, text in turns.items()]


_DRONE = {  # each command's words, and the values of its arguments
    "climb": ("Go up to {metres} metres, {pace}.", {"metres": range(5, 120), "pace": ["slowly", "quickly"]}),
    "descend": ("Come down by {metres} metres.", {"metres": range(1, 40)}),
    "fly": (
        "Head {way} for {metres} metres.",
        {"way": ["north", "east", "south", "west"], "metres": range(900)},
    ),
    "turn": ("Turn {degrees} degrees to the {side}.", {"degrees": range(180), "side": ["left", "right"]}),
    "hover": ("Stay where you are for {seconds} seconds.", {"seconds": range(5, 90)}),
    "circle": ("Circle the {site} {laps} times.", {"site": ["barn", "mast", "pond"], "laps": range(2, 9)}),
    "survey": ("Map field {field} in {pattern}.", {"field": range(1, 30), "pattern": ["strips", "spirals"]}),
    "photograph": ("Take {shots} {band} pictures.", {"shots": range(2, 50), "band": ["colour", "infrared"]}),
    "record": ("Film the next {seconds} seconds.", {"seconds": range(10, 300)}),
    "zoom": ("Zoom in {times} times.", {"times": range(2, 20)}),
    "spray": ("Spray {litres} litres of {liquid}.", {"litres": range(2, 15), "liquid": ["water", "feed"]}),
    "release": ("Drop the parcel in bay {bay}.", {"bay": range(1, 5)}),
    "measure": ("Read the {sensor} sensor.", {"sensor": ["wind", "humidity", "temperature", "battery"]}),
    "limit_speed": ("Keep below {kmh} km/h.", {"kmh": range(10, 70)}),
    "signal": ("Show a {colour} light.", {"colour": ["amber", "green", "red", "white"]}),
    "touch_down": ("Land on the {place}.", {"place": ["pad", "roof", "trailer", "grass"]}),
}


def drone(count: int) -> list[dict]:
    """Generated orders to a farm drone. Each row has the same 16 tool schemas, and one call."""

    def schema(name: str, arguments: dict) -> dict:
        properties = {
            key: {"type": "integer"} if isinstance(values, range) else {"type": "string", "enum": values}
            for key, values in arguments.items()
        }
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    draw, rows = random.Random(0), []
    tools = [schema(name, arguments) for name, (_, arguments) in _DRONE.items()]
    for _ in range(count):
        name, (words, choices) = draw.choice(list(_DRONE.items()))
        arguments = {key: draw.choice(values) for key, values in choices.items()}
        call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        asked = chat(
            system="You fly a farm drone. Obey each order with one call.", user=words.format(**arguments)
        )
        rows.append({"messages": [*asked, {"role": "assistant", "tool_calls": [call]}], "tools": tools})
    return rows


def tool_template() -> Path:
    """Qwen2.5's chat template, as SmolLM2's has no tools. Importing TRL for it would cost a side memory."""
    return Path(find_spec("trl").origin).parent / "chat_templates" / "qwen2_5.jinja"


def cafe_orders(count: int) -> list[str]:
    lines = (Path(__file__).resolve().parents[1] / "examples/demo/train.jsonl").read_bytes().splitlines()
    return [json.loads(lines[number % len(lines)])["prompt"] for number in range(count)]
