"""Fine-tune a small chat model on café orders, and print what plain transformers answers before and after."""

import transformers

import tunery

ORDERS = [
    "Three big mochas to go, if you don't mind.",
    "I think I'll have a small green tea for here.",
    "Two regular chai lattes to take away!",
]


def answers(model: str) -> list[str]:
    chat = transformers.pipeline("text-generation", model, dtype="float32")
    chats = [[{"role": "user", "content": order}] for order in ORDERS]
    replies = chat(chats, max_new_tokens=40, do_sample=False)
    return [reply[0]["generated_text"][-1]["content"] for reply in replies]


run = tunery.train("examples/demo/recipe.yaml")
for order, before, after in zip(ORDERS, answers(run.recipe["model"]), answers(str(run.model)), strict=True):
    print(f"\n{order}\n  before: {before!r}\n  after:  {after!r}")
print(f"\nTalk to it: .venv/bin/tunery chat {run.path}")
