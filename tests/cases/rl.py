from tiny_models import chat_rows, write_jsonl


def letters(completions):
    """The toy task: the share of a completion that is lower-case English letters."""
    return [sum("a" <= character <= "z" for character in text) / max(len(text), 1) for text in completions]


def case(method, family="llama", **settings):
    # At the resume law's batch size of 4, a rollout lasts four steps: step 5 is the second rollout's first.
    return lambda tiny, folder: {
        "method": method,
        "model": str(tiny(family)),
        "data": str(write_jsonl(folder / "prompts.jsonl", chat_rows(11))),
        "rewards": [f"{__file__}:letters"],
        "max_new_tokens": 6,
        "rollout": {"size": 8, "group": 2, "passes": 2, "temperature": 0.8},
        "kl": {"coefficient": 0.1, "target": 0.1},
        **settings,
    }


CASES = {
    "ppo": case("ppo"),
    "ppo-lora": case("ppo", "gpt2", lora={"rank": 4}),
    "nlpo": case("nlpo", nlpo={"min_tokens": 5, "refresh": 1}),
    "a2c": case("a2c"),
    "trpo": case("trpo", trpo={"iterations": 2}),
    "grpo": case("grpo"),
}
