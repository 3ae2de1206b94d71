"""Telling which legacy encoding a file is in, or refusing to guess."""

from tunery.core.errors import DataError

# What people's computers saved text in. The rarer code pages only add near misses.
_CANDIDATES = [
    *("cp1252", "cp1250", "cp1254", "cp1257", "mac_roman", "cp850"),
    *("cp1251", "koi8_r", "cp866", "mac_cyrillic", "iso8859_5", "cp1253", "iso8859_7", "cp1255", "cp1256"),
    *("cp874", "cp932", "euc_jp", "gb18030", "cp950", "cp949"),
]


def guess_encoding(sample: bytes, file: str) -> str:
    """The one encoding in which `sample` reads as a language."""
    from charset_normalizer import from_bytes

    matches = list(from_bytes(sample, cp_isolation=_CANDIDATES, preemptive_behaviour=False))
    foreign = sum(byte > 127 for byte in sample)
    if matches and foreign > max(200, len(sample) // 4):
        return matches[0].encoding
    raise DataError(f"{file} is not UTF-8. Give its encoding, as in --encoding cp1252.")
