"""`tunery inspect`: what a recipe would train on, found without loading weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice
from typing import Any

import numpy as np
from rich.text import Text

from tunery.core.console import output, printable, say
from tunery.core.types import Labelled, Prompted, Rated, Tokenizer, Tokens
from tunery.data.images.showing import readable
from tunery.models.batch import distinct_tokens
from tunery.run.job import Job

_SAMPLED_STEPS = 8


def describe(job: Job, show: int | None) -> dict[str, Any]:
    """The row counts, and each sequence of the first `show` examples (None: of all)."""
    stores = job.stores["train"].values()
    accounts = [store.account for store in stores]
    lengths = np.concatenate([store.lengths() for store in stores])
    steps = [job.data.examples(step + 1) for step in range(min(_SAMPLED_STEPS, job.data.steps_per_epoch))]
    sequences = [[part.ids for example in step for part in example.parts] for step in steps]
    examples = []
    for example in chain.from_iterable(islice(store, show) for store in stores):
        for part in example.parts:
            info, reference = example.info, None
            if isinstance(info, Prompted):  # the model learns from answers of its own
                asked = slice(info.prompt_length)
                part = replace(part, ids=part.ids[asked], weights=np.zeros_like(part.weights[asked]))
                reference = info.reference
            spans = list(_spans(job.tokenizer, part))
            if isinstance(example.info, Labelled):
                spans += [("\n", False), (str(example.info.label), True)]
            if isinstance(info, Rated):
                spans += [(f"\n({'un' * (not info.desirable)}desirable)", False)]
            trained = [text for text, is_trained in spans if is_trained]
            text = "".join(text for text, _ in spans)
            examples.append({"text": text, "trained": trained, "spans": spans, "reference": reference})
    return {
        "rows": sum(account.rows for account in accounts),
        "kept": sum(account.kept for account in accounts),
        "dropped": [note for account in accounts for note in account.dropped],
        "cut": [note for account in accounts for note in account.cut],
        "notices": [notice for account in accounts for notice in account.notices],
        "images": sum(account.images for account in accounts),
        "steps": job.steps,
        "lengths": {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())},
        "sharing": {
            "tokens": sum(len(ids) for step in sequences for ids in step),
            "distinct": sum(map(distinct_tokens, sequences)),
        },
        "examples": examples,
    }


def _spans(tokenizer: Tokenizer, part: Tokens) -> Iterator[tuple[str, bool]]:
    """Runs of text, and whether each is trained. Decoding from the start keeps spaces between them."""
    if part.context is not None:
        yield tokenizer.decode(part.context.tolist()) + "\n", False
    decode = partial(readable, tokenizer, clean_up_tokenization_spaces=False)
    whole, end, start = decode(part.ids), 0, 0
    for trained, run in groupby(part.weights != 0):
        end += len(list(run))
        text = decode(part.ids[:end])
        # A character whose bytes lie in two runs is shown in the second, where it becomes whole.
        stop = len(text if whole.startswith(text) else text.rstrip("\ufffd"))
        if stop > start:
            yield whole[start:stop], bool(trained)
            start = stop


def show(found: dict[str, Any]) -> None:
    """Print what `describe` found. Without colour, trained text stands between ⟦ and ⟧."""
    coloured = output.color_system is not None and not output.no_color
    for number, example in enumerate(found["examples"], 1):
        output.rule(f"Sequence {number}: trained text is {'green' if coloured else 'in ⟦ ⟧'}", align="left")
        text = Text()
        for span, trained in example["spans"]:
            shown = printable(span) if coloured or not trained else f"⟦{printable(span)}⟧"
            text.append(shown, style="bold green" if trained else "dim")
        output.print(text)
        if example["reference"] is not None:
            say(f"Reference, for rewards and metrics only: {example['reference']}")
    output.rule("Rows", align="left")
    lengths, sharing = found["lengths"], found["sharing"]
    output.print(
        f"{found['rows']:,} read, {found['kept']:,} kept ({len(found['cut']):,} of them truncated), "
        f"{len(found['dropped']):,} dropped; {found['steps']:,} steps.\n"
        f"Tokens in an example: {lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,}.\n"
        f"Shared prefixes: the first steps' {sharing['tokens']:,} tokens are {sharing['distinct']:,} "
        f"distinct ones, a saving of {1 - sharing['distinct'] / sharing['tokens']:.0%}."
    )
    for kind, word in (("dropped", "dropped"), ("cut", "truncated")):
        for note in found[kind][:10]:
            say(f"{word} {note['file']}:{note['line']}: {note['reason']}")
        if len(found[kind]) > 10:
            output.print(f"and {len(found[kind]) - 10:,} more {word}; --json lists them all.")
