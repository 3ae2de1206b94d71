"""An episode's ids: the prompt of each turn, and the branches that are trained."""

import numpy as np

from tunery.core.types import Ids, Tokens
from tunery.data.chat.codec import Codec


class Context:
    """Every prompt is the template's own text. Where that repeats what was sampled, so do its ids.

    Where it does not, as when the template drops reasoning or respaces a call, a new branch begins.
    """

    def __init__(self, codec: Codec, limit: int) -> None:
        self._codec, self._limit = codec, limit
        self._known: list[tuple[str, Ids]] = []
        """Each text so far that starts the next one, with its ids."""
        self.branches: list[Tokens] = []

    def prompt(self, text: str) -> Ids:
        text = self._codec.shorten(text, self._limit)
        while self._known and not text.startswith(self._known[-1][0]):
            self._known.pop()
        before, ids = self._known[-1] if self._known else ("", np.empty(0, np.int32))
        head, whole = self._codec.encode([before, text])
        added = self._codec.continuation(head, whole, text[len(before) :])
        self._known.append((text, np.concatenate([ids, np.array(added, np.int32)])))
        return self._known[-1][1]

    def add(self, sampled: Ids) -> None:
        """The answer to the last prompt."""
        text, prompt = self._known[-1]
        ids, weights = np.r_[prompt, sampled], np.r_[np.zeros(len(prompt)), np.ones(len(sampled))]
        self._known.append((text + self.text_of(prompt, sampled), ids))
        if self.branches and np.array_equal(last := self.branches[-1].ids, prompt[: len(last)]):
            weights[: len(last)] = self.branches.pop().weights
        self.branches.append(Tokens(ids, weights.astype(np.float32)))

    def text_of(self, prompt: Ids, sampled: Ids) -> str:
        """After the prompt's end, as some tokenizers drop the blank that starts a text."""
        lead = prompt[-8:].tolist()
        decode = self._codec.tokenizer.decode
        before, text = (
            decode(x, clean_up_tokenization_spaces=False) for x in (lead, lead + sampled.tolist())
        )
        return text[len(before) :]
