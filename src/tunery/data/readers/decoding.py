"""From a file's bytes to its lines: compression, text encoding and line endings."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, cast

from tunery.core.console import notice
from tunery.core.errors import DataError, SettingError
from tunery.data.readers.base import MAX_RECORD

BAD = "\udcff"
"""Stands for bytes that do not decode, so that they spoil one row and not the file. No real text has it."""
codecs.register_error("tunery.mark", lambda error: (BAD, cast(UnicodeDecodeError, error).end))

_HEAD = 1 << 18
_PIECE = 1 << 12
_SAMPLE = 1 << 16
_ASCII_RUN = re.compile(rb"(?<=[\0-\x7f]{40})[\0-\x7f]+")
# chardet names the widest relative, which maps some punctuation differently from the one in common use.
_COMMON = {"big5hkscs": "cp950", "euc_jis_2004": "euc_jp"}


@contextmanager
def open_bytes(path: Path, *, unpack: bool = True) -> Iterator[IO[bytes]]:
    """The file's bytes. Gzip is known by its content, since browsers unpack files without renaming them."""
    try:
        with path.open("rb") as stream:
            packed = unpack and stream.peek(2)[:2] == b"\x1f\x8b"
            yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if packed else stream
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file ({error}). Copy or download it again.") from error
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from error


class TextFile:
    """A file read as text, whatever the platform's default encoding."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self.name = str(path)
        self._asked = encoding

    @cached_property
    def encoding(self) -> str:
        with open_bytes(self.path) as stream:
            start = stream.read(_PIECE)
        # A byte-order mark outranks the setting, which may be meant for the other files of a folder.
        if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
            return marked.removesuffix("-sig")
        if self._asked:
            return self._check_asked(self._asked)
        # UTF-16 without a mark can be valid UTF-8, and so can a file of zeros. One or two NULs are strays.
        encoding = self._detect(start) if start.count(0) > 2 else "utf-8"
        if not encoding.startswith(("utf-16", "utf-32")):
            sample = self._beyond_ascii()
            good, bad = _as_utf8(sample)
            if bad <= max(good, 3):  # for one damaged byte chardet rules UTF-8 out, which garbles the rest
                return "utf-8"
            encoding = self._detect(sample)
        notice(f"{self.name} is not UTF-8; reading it as {encoding}. --encoding sets another.")
        return encoding

    @property
    def undecodable(self) -> str:
        """The reason to give for a row that holds `BAD`."""
        return (
            f"it has bytes that are not {self.encoding} text. Fix them, or give the file's encoding, "
            "as in --encoding cp1252."
        )

    @contextmanager
    def open(self) -> Iterator[io.TextIOWrapper]:
        with self._open("") as stream:
            first = stream.readline(_HEAD)
        # Only a file that ends its first line with a lone CR ends lines that way. Elsewhere it is text.
        with self._open(None if first.endswith("\r") and len(first) < _HEAD else "\n") as stream:
            yield stream

    def lines(self, limit: int) -> Iterator[str]:
        """Lines that end in "\\n", but for the last. One of over `limit` characters comes in pieces."""
        with self.open() as stream:
            while line := stream.readline(limit):
                yield line.replace("\r\n", "\n")

    def records(self) -> Iterator[str]:
        """Whole lines, but only the start of one that is longer than `MAX_RECORD`."""
        with self.open() as stream:
            while line := stream.readline(MAX_RECORD + 2):
                yield line.replace("\r\n", "\n")
                while line and line[-1] != "\n":
                    line = stream.readline(_HEAD)

    def head(self) -> list[str]:
        """The first lines, to detect a layout from. The first may be cut short."""
        with self.open() as stream:
            text = stream.read(_HEAD)
        lines = text.replace("\r\n", "\n").split("\n")
        return [line + "\n" for line in (lines[:-1] if len(text) == _HEAD and lines[1:] else lines)[:1000]]

    @contextmanager
    def _open(self, newline: str | None) -> Iterator[io.TextIOWrapper]:
        encoding = "utf-8-sig" if self.encoding == "utf-8" else self.encoding
        with open_bytes(self.path) as raw, io.TextIOWrapper(raw, encoding, "tunery.mark", newline) as stream:
            yield stream

    def _check_asked(self, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise SettingError(
                f"encoding: '{encoding}' is not a text encoding. Usual ones are utf-8, cp1252 and cp1251."
            ) from None
        encoding = codecs.lookup(encoding).name
        if encoding in ("utf-16", "utf-32"):
            return f"{encoding}-le"  # the file has no mark, and these codecs need one
        if not encoding.startswith("utf"):
            # Legacy text of any length is next to never valid UTF-8, while UTF-8 always "decodes" as legacy.
            good, bad = _as_utf8(self._beyond_ascii())
            if good and not bad:
                notice(f"{self.name} is UTF-8, so --encoding {encoding} is not applied to it.")
                return "utf-8"
        return encoding

    def _detect(self, sample: bytes) -> str:
        import chardet

        found = chardet.detect(
            sample, max_bytes=_SAMPLE, prefer_superset=True, compat_names=False, no_match_encoding=None
        )
        encoding = found["encoding"]
        if encoding is None:
            raise DataError(
                f"{self.name} is not a text file. Save it as JSONL, JSON, CSV, xlsx or Parquet; "
                "if it is text after all, give --encoding."
            )
        if found["confidence"] < chardet.MINIMUM_THRESHOLD:  # Latin code pages differ in too few letters
            start = next((place for place, byte in enumerate(sample) if byte > 127), 0)
            passage = sample[max(0, start - 15) : start + 40].split(b"\n")[0]
            raise DataError(
                f"{self.name} is not UTF-8, and its encoding cannot be detected reliably. "
                "Save it as UTF-8, or give the encoding in which it reads well, such as:"
                + "".join(
                    f"\n  --encoding {name}: {passage.decode(name, 'ignore').strip()!r}"
                    for name in dict.fromkeys(["cp1252", encoding, "cp1250", "cp1251", "mac-roman"])
                )
            )
        return _COMMON.get(encoding, encoding)

    def _beyond_ascii(self) -> bytes:
        """The first lines that say something about the encoding, however deep in the file they are."""
        sample = bytearray()
        with open_bytes(self.path) as stream:
            for line in filterfalse(bytes.isascii, iter(partial(stream.readline, _PIECE), b"")):
                sample += _ASCII_RUN.sub(b"", line)
                if len(sample) > _SAMPLE:
                    break
        return bytes(sample)


def _as_utf8(sample: bytes) -> tuple[int, int]:
    """How many characters beyond ASCII decode as UTF-8, and how many do not."""
    text, _ = codecs.utf_8_decode(sample, "tunery.mark", False)  # it may end mid-letter
    bad = text.count(BAD)
    return len(text) - len(text.encode("ascii", "ignore")) - bad, bad
