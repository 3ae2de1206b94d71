from tiny_models import chat_rows, write_jsonl


def anchored_focal(logprobs, reference_logprobs, score):
    """It takes all that a loss can, and the mean ties each token to the rest of its example."""
    drift = (logprobs - reference_logprobs).mean()
    return -score * (1 - logprobs.exp()) ** 2 * logprobs + drift**2


def scored_rows(count):
    return [row | {"score": 1 + number % 3} for number, row in enumerate(chat_rows(count))]


CASES = {
    "own-loss": lambda tiny, folder: {
        "model": str(tiny("llama")),
        "data": str(write_jsonl(folder / "scored.jsonl", scored_rows(11))),
        "loss": f"{__file__}:anchored_focal",
        "lora": {"rank": 4},
    }
}
