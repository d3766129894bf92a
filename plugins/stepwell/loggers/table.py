"""metrics.csv: rows are appended, and the file is written anew only when it gains a column or loses rows."""

from __future__ import annotations

import csv
import io
import posixpath
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, count, islice
from typing import IO, Any

from stepwell import storage
from stepwell.loggers.cells import as_text
from stepwell.storage import locate, write_text
from stepwell.storage.retries import retried

Row = dict[str, str]
#: The number of rows, and a checksum that tells them from another run's.
Mark = tuple[int, int]
START: Mark = (0, 0)


class Table:
    """One CSV file of metrics, which may exist already."""

    def __init__(self, path: str, may_write: Callable[[], bool] | None = None) -> None:
        self.path, self._may_write = path, may_write
        self.mark = self._written = START
        self._columns: list[str] = []
        self._size = 0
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

    def flush(self) -> None:
        system, inner = locate(self.path)
        changed = _size(system, inner) != self._size  # Another run, a crash or a failed write has been at it.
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
            data = text.getvalue().encode(errors="backslashreplace")
            with system.open(inner, "ab") as file:
                file.write(data)
            self._size += len(data)
        self.waiting, self._written = [], self.mark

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
        self._columns, self._size = reader.columns, _size(*locate(self.path))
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

        write_text(self.path, fill)
        self._columns, self._size = columns, _size(*locate(self.path))

    def _keep_copy(self) -> None:
        system, inner = locate(self.path)
        free = next(number for number in count(1) if not storage.exists(storage.normalize(f"{self.path}.{number}.bak")))
        # Each rerun of a finished job takes the same last rows back, and logs them again.
        if free == 1 or system.cat_file(inner) != system.cat_file(f"{inner}.{free - 1}.bak"):
            system.cp_file(inner, f"{inner}.{free}.bak")


class _Reader:
    """The whole rows of a file, read one by one. Reading also finds out what is wrong with it."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.columns: list[str] = []
        #: Whether the last row was cut off, and whether the file isn't as this module writes it.
        self.torn = self.foreign = False

    def first(self, rows: int) -> Iterator[Row]:
        with closing(iter(self)) as all_rows:  # type: ignore[type-var]
            yield from islice(all_rows, rows)

    def __iter__(self) -> Iterator[Row]:
        system, inner = locate(self._path)
        if not _size(system, inner):
            return
        with system.open(inner, "r", encoding="utf-8-sig", errors="replace", newline="") as file:
            lines = self._whole(file)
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


def _size(system: Any, path: str) -> int:
    system.invalidate_cache(posixpath.dirname(path))
    try:
        return int(retried(system.unstrip_protocol(path), partial(system.size, path)))
    except FileNotFoundError:
        return 0


def _after(mark: Mark, rows: Iterable[Row]) -> Mark:
    number, checksum = mark
    for row in rows:
        number, checksum = number + 1, zlib.crc32(ascii(sorted(row.items())).encode(), checksum)
    return number, checksum


def _cell(value: Any) -> str:
    if hasattr(value, "item") and hasattr(value, "shape"):
        value = value.item() if all(size == 1 for size in value.shape) else value.tolist()
    return "" if value is None else repr(value) if isinstance(value, int | float) else as_text(str(value))
