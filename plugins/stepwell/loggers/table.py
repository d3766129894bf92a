"""metrics.csv: rows are appended, and the file is written anew only when it gains a column or loses rows.

A bucket has no appending, so there each flush uploads all of it.
"""

from __future__ import annotations

import csv
import io
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, count, islice
from time import monotonic
from typing import IO, Any

from stepwell import storage
from stepwell.loggers.cells import as_text
from stepwell.storage import write_text

Row = dict[str, str]
#: The number of rows, and a checksum that tells them from another run's.
Mark = tuple[int, int]
START: Mark = (0, 0)

_FLUSH_SECONDS = 30.0
#: In a bucket, rows also wait this many times as long as the last upload took.
_REST = 50


class Table:
    """One CSV file of metrics, which may exist already."""

    def __init__(self, path: str, may_write: Callable[[], bool] | None = None) -> None:
        self.path, self._may_write = path, may_write
        self.mark = self._written = START
        self._columns: list[str] = []
        self._size = 0
        self._file = storage.normalize(path)
        self._in_bucket = storage.is_bucket(storage.split(self._file)[0])
        #: What the file in a bucket holds, once that is known.
        self._contents: bytes | None = None
        self._due_at = monotonic() + _FLUSH_SECONDS
        self._rewound_to: Mark | None = None
        #: The rows that aren't in the file yet.
        self.waiting: list[Row] = []
        self.flush()

    @property
    def is_written(self) -> bool:
        """Whether the file has any rows."""
        return self._written != START

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        cells = {**metrics, "step": metrics.get("step", self.mark[0]) if step is None else step}
        row = {as_text(str(key)): cell for key, value in cells.items() if (cell := _cell(value))}
        self.waiting.append(row)
        self.mark = _after(self.mark, [row])

    def is_due(self, most_waiting: int) -> bool:
        """Whether to flush. Uploads get rarer as the file grows, or their sum would grow with its square."""
        enough = max(most_waiting, self._written[0] // 10) if self._in_bucket else most_waiting
        return len(self.waiting) >= enough or monotonic() > self._due_at

    def flush(self) -> None:
        began = monotonic()
        self._flush()
        took = monotonic() - began
        self._due_at = began + took + max(_FLUSH_SECONDS, _REST * took if self._in_bucket else 0)

    def _flush(self) -> None:
        changed = storage.size(self._file) != self._size  # Another run, a crash or a failed write has been at it.
        if (changed or self.waiting) and self._may_write is not None and not self._may_write():
            self.waiting = []
            return
        if changed:
            self._take_over()
        if not self.waiting:
            return
        columns = list(dict.fromkeys(chain(self._columns or ("epoch", "step"), *self.waiting)))
        if not self._columns and not any("epoch" in row for row in self.waiting):
            columns.remove("epoch")
        if columns != self._columns:
            self._rewrite(columns, chain(_Reader(self.path), self.waiting))
        else:
            text = io.StringIO()
            csv.DictWriter(text, columns).writerows(self.waiting)
            self._append(text.getvalue().encode(errors="backslashreplace"))
        self.waiting, self._written = [], self.mark

    def _append(self, data: bytes) -> None:
        if self._in_bucket:
            self._upload((self._contents or _contents_of(self._file)) + data)
        else:
            with open(self._file, "ab") as file:
                file.write(data)
            self._size += len(data)

    def _upload(self, contents: bytes) -> None:
        storage.write_bytes(self._file, contents)
        self._contents, self._size = contents, len(contents)

    def rewind(self, mark: Mark, earlier: str, under_way: bool = False) -> None:
        """Makes the table hold the rows up to `mark`: its own, or if it's empty those of the file `earlier`.

        Nothing happens unless they are the very rows that were marked.
        """
        self._rewind(mark, earlier, again=under_way or mark == self._rewound_to)
        self._rewound_to = mark

    def _rewind(self, mark: Mark, earlier: str, again: bool) -> None:
        if mark == self.mark:
            return
        still_waiting = self.waiting[: max(mark[0] - self._written[0], 0)]
        if _after(self._written, still_waiting) == mark:
            self.waiting, self.mark = still_waiting, mark
            return
        source = _Reader(self.path if self.is_written else earlier)
        if _after(START, source.first(mark[0])) != mark:
            return
        # The second time, it is only the rows of the start hooks that a resume has repeated.
        if self.is_written and not again:
            self._keep_copy()
        self._rewrite(source.columns, source.first(mark[0]))
        self.waiting, self.mark, self._written = [], mark, mark

    def _take_over(self) -> None:
        reader = _Reader(self.path)
        found = _after(START, reader)
        # A write that failed halfway may have got some of the waiting rows in.
        extra = max(found[0] - self._written[0], 0)
        if _after(self._written, self.waiting[:extra]) == found:
            del self.waiting[:extra]
        self._written, self.mark = found, _after(found, self.waiting)
        self._columns, self._size, self._contents = reader.columns, storage.size(self._file), None
        if reader.foreign:
            self._keep_copy()
        if reader.torn or reader.foreign:
            self._rewrite(reader.columns, reader)

    def _rewrite(self, columns: list[str], rows: Iterable[Row]) -> None:
        def fill(file: IO[str]) -> None:
            if columns:
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows(rows)

        if self._in_bucket:
            fill(text := io.StringIO())
            self._upload(text.getvalue().encode(errors="backslashreplace"))
        else:
            write_text(self._file, fill)
            self._size = storage.size(self._file)
        self._columns = columns

    def _keep_copy(self) -> None:
        free = next(number for number in count(1) if not storage.exists(f"{self._file}.{number}.bak"))
        contents, latest = _contents_of(self._file), f"{self._file}.{free - 1}.bak"
        # Each rerun of a finished job takes the same last rows back, and logs them again.
        if free == 1 or storage.size(latest) != len(contents) or _contents_of(latest) != contents:
            storage.write_bytes(f"{self._file}.{free}.bak", contents)


class _Reader:
    """The whole rows of a file, read one by one. Reading also finds out what is wrong with it."""

    def __init__(self, path: str) -> None:
        self._path = storage.normalize(path)
        self.columns: list[str] = []
        #: Whether the last row was cut off, and whether the file isn't as this module writes it.
        self.torn = self.foreign = False

    def first(self, rows: int) -> Iterator[Row]:
        with closing(iter(self)) as all_rows:  # type: ignore[type-var]
            yield from islice(all_rows, rows)

    def __iter__(self) -> Iterator[Row]:
        if not storage.size(self._path):
            return
        with storage.reading(self._path) as file:
            lines = self._whole(io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace", newline=""))
            first = next(lines, "")
            delimiter = next((each for each in ",;\t" if "step" in next(csv.reader([first], delimiter=each), [])), ",")
            rows = csv.reader(chain([first], lines), delimiter=delimiter, strict=True)
            try:
                self.columns = next(rows, [])
                self.foreign = delimiter != ","
                for cells in rows:
                    self.foreign |= len(cells) > len(self.columns)
                    if row := {key: cell for key, cell in zip(self.columns, cells, strict=False) if cell}:
                        yield row
            except csv.Error:
                self.foreign = True

    def _whole(self, lines: Iterable[str]) -> Iterator[str]:
        for line in lines:
            if line.endswith("\n"):
                yield line
            elif line.endswith("\r"):
                self.torn = True
                yield line
            else:
                self.torn = True


def first_row(path: str) -> str:
    """A checksum of the file's first row, which stays the same when columns are added. Empty if there is none."""
    rows, checksum = _after(START, _Reader(path).first(1))
    return str(checksum) if rows else ""


def _contents_of(path: str) -> bytes:
    return storage.read(path, lambda file: file.read())


def _after(mark: Mark, rows: Iterable[Row]) -> Mark:
    number, checksum = mark
    for row in rows:
        number, checksum = number + 1, zlib.crc32(ascii(sorted(row.items())).encode(), checksum)
    return number, checksum


def _cell(value: Any) -> str:
    if hasattr(value, "item") and hasattr(value, "shape"):
        value = value.item() if all(size == 1 for size in value.shape) else value.tolist()
    return "" if value is None else repr(value) if isinstance(value, int | float) else as_text(str(value))
