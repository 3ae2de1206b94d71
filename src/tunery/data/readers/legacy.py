"""Telling which legacy encoding a file is in, or refusing to guess."""

import re

from tunery.core.errors import DataError

# What people's computers saved text in. Rarer ones only add near misses.
_LATIN = ["cp1252", "cp1250", "mac_roman"]
_OTHER = [
    *("cp1251", "koi8_r", "koi8_u", "cp866", "mac_cyrillic", "iso8859_5", "cp1253", "iso8859_7", "cp1255"),
    *("cp1256", "cp874", "cp932", "euc_jp", "gb18030", "cp950", "cp949"),
]
_LEAST_EVIDENCE = 200  # bytes
_MARGIN = 0.1
_ALPHABET_BY_CHANCE = 0.35  # any bytes decode in a one-byte encoding, and score up to this


def guess_encoding(sample: bytes, file: str) -> str:
    """The one encoding in which `sample` reads as a language. A near tie is for the user to settle."""
    from charset_normalizer import from_bytes

    foreign = sum(byte > 127 for byte in sample)
    in_words = sum(map(len, re.findall(rb"[\x80-\xff]{3,}", sample)))
    # Latin code pages differ in a few accented letters, too few for statistics to be trusted.
    if 2 * in_words < foreign:
        raise _refusal(sample, file, _LATIN)
    matches = from_bytes(sample, cp_isolation=_OTHER, preemptive_behaviour=False)
    scores = {match.encoding: match.coherence - match.chaos for match in matches}
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    if ranked and foreign >= _LEAST_EVIDENCE:
        multibyte = any(match.multi_byte_usage for match in matches if match.encoding == ranked[0])
        runner_up = max([0.0 if multibyte else _ALPHABET_BY_CHANCE, *(scores[name] for name in ranked[1:])])
        if scores[ranked[0]] >= runner_up + _MARGIN:
            return ranked[0]
    raise _refusal(sample, file, [*ranked[:4], "cp1251", "cp1252"])


def _refusal(sample: bytes, file: str, encodings: list[str]) -> DataError:
    """Shows one passage in each encoding, since its owner sees at a glance which is right."""
    start = next(index for index, byte in enumerate(sample) if byte > 127)
    passage = sample[max(0, start - 15) : start + 40].split(b"\n")[0]
    readings = "".join(
        f"\n  --encoding {encoding}: {passage.decode(encoding, 'ignore').strip()!r}"
        for encoding in dict.fromkeys(encodings)
    )
    return DataError(
        f"{file} is not UTF-8, and its encoding cannot be told for certain. "
        f"Save it as UTF-8, or give the encoding in which it reads well, such as:{readings}"
    )
