"""Sources on disk: choosing each file's reader."""

import hashlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tunery.core.console import notice
from tunery.core.errors import DataError
from tunery.data.readers.base import Opened, Rows, Unused
from tunery.data.readers.columnar import Parquet
from tunery.data.readers.decoding import TextFile, open_bytes
from tunery.data.readers.delimited import Delimited, holds_table
from tunery.data.readers.jsons import JsonFile, is_object
from tunery.data.readers.locate import JSON_SUFFIXES, PROSE_SUFFIXES, TABLE_SUFFIXES, suffix
from tunery.data.readers.prose import Prose
from tunery.data.readers.workbook import Workbook
from tunery.settings.data import Source
from tunery.settings.scopes import Scope, keys

_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file. Save it as plain xlsx or CSV",
    b"%PDF-": "a PDF. Extract its text to a .txt file",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch that with: git lfs pull",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or use gzip",
    b"BZh91AY": "compressed with bzip2. Unpack it, or use gzip",
}


Reader = Parquet | Workbook | JsonFile | Delimited | Prose


class Files(Opened):
    def __init__(self, source: Source, name: str, files: list[Path], evaluation: bool) -> None:
        super().__init__(source, name)
        self.files = files
        self.readers = [_reader(path, source, evaluation) for path in files]
        tables = [reader.file.path for reader in self.readers if isinstance(reader, Delimited)]
        if not source.delimiter and (
            guessed := [path for path in tables if suffix(path) not in TABLE_SUFFIXES]
        ):
            more = f", like {len(guessed) - 1} more beside it" if guessed[1:] else ""
            notice(f"{guessed[0]} is read as a table{more}. If it is raw text, give --delimiter none.")
        prose = {isinstance(reader, Prose): path for reader, path in zip(self.readers, files, strict=True)}
        if len(prose) > 1:
            text, records = prose[True], prose[False]
            raise DataError(
                f"{source.path} has both raw text ({text.name}) and records ({records.name}). "
                f"Choose with a glob, as in '{records.parent / ('*' + records.suffix)}'."
            )
        self.running_text = True in prose

    def _read(self, unused: Unused | None) -> Rows:
        for reader in self.readers:
            yield from reader.rows(unused) if isinstance(reader, Parquet) else reader.rows()

    def _content(self) -> Iterator[bytes]:
        yield self.source.model_dump_json(include=set(keys(Source, Scope.FILES))).encode()
        for path, reader in zip(self.files, self.readers, strict=True):
            digest = hashlib.sha256(suffix(path).encode())
            with open_bytes(path, unpack=False) as stream:
                for block in iter(partial(stream.read, 1 << 20), b""):
                    digest.update(block)
            yield digest.digest()
            if isinstance(reader, JsonFile) and not reader.by_line:
                yield bytes([reader.evaluation])  # one JSON object can hold several splits


def _reader(path: Path, source: Source, evaluation: bool) -> Reader:
    """Content outranks the name wherever it leaves no doubt."""
    with open_bytes(path) as stream:
        start = stream.read(512)
    kind = suffix(path)
    for mark, what in _UNREADABLE.items():
        if start.startswith(mark):
            raise DataError(f"{path} is {what}.")
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise DataError(f"{path} is a tar archive. Unpack it and give the folder.")
    if start.startswith(b"PAR1\x15") or kind == ".parquet":
        return Parquet(path)
    if start.startswith(b"PK\x03\x04") or kind in (".xlsx", ".xlsm"):
        return Workbook(path, source)

    file = TextFile(path, source.encoding)
    if kind in JSON_SUFFIXES:
        return JsonFile(file, source.split, evaluation)
    if kind in TABLE_SUFFIXES:
        return Delimited(file, source)
    if kind in PROSE_SUFFIXES or (source.delimiter or "").lower() == "none":
        return Prose(file)
    head = [line for line in file.head() if line.strip()]
    if head and all(map(is_object, head[:3])):
        return JsonFile(file, source.split, evaluation)
    return Delimited(file, source) if source.delimiter or holds_table(head) else Prose(file)
