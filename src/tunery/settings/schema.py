"""A JSON Schema for recipes, which lets an editor complete and check them."""

from typing import Any

from tunery.settings.recipe import Recipe

Schema = dict[str, Any]
_PATH = {"type": "string"}
_SHORT_FORMS = {"Source": _PATH, "Reward": _PATH, "Kl": {"type": "number"}, "Lora": {"type": "boolean"}}


def json_schema() -> Schema:
    """pydantic describes a recipe once it is read, so the short forms in which one is written are added."""
    schema = _with_lone_items(Recipe.model_json_schema())
    del schema["required"]  # flags may give them
    schema["patternProperties"] = {r"^\w+\.": {}}  # dotted keys, such as lora.rank
    sections = schema["$defs"]
    for name, short in _SHORT_FORMS.items():
        sections[name] = {"anyOf": [sections[name], short]}
    sets, source = sections["Eval"]["properties"]["data"], {"$ref": "#/$defs/Source"}
    sets["anyOf"] = [
        {"type": sets.pop("type"), "additionalProperties": sets.pop("additionalProperties")},
        {"type": "array", "items": source},
        source,
    ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": "tunery recipe"}


def _with_lone_items(node: object) -> Any:
    """One item may stand for a list, and a number for a text."""
    if isinstance(node, list):
        return list(map(_with_lone_items, node))
    if not isinstance(node, dict):
        return node
    node = {key: value if key == "default" else _with_lone_items(value) for key, value in node.items()}
    if node.get("type") == "string" and not node.keys() & {"enum", "const"}:
        node["type"] = ["string", "number"]
    if node.get("type") == "array" and "items" in node:
        item = node.pop("items")
        node["anyOf"] = [{"type": node.pop("type"), "items": item}, item]
    return node
