"""How far to read ahead in a store. The clients' own fixed amounts, 50 MB in s3fs, suit only reading all of a file."""

from __future__ import annotations

from typing import Any

from fsspec.caching import BaseCache

_LEAST_BYTES = 16 << 10
_MOST_BYTES = 64 << 20


class GrowingReadAhead(BaseCache):  # type: ignore[misc]
    """Fetches only what is asked for after a seek, and then as much ahead as has been read in a row."""

    name = "growing"

    def __init__(self, blocksize: int, fetcher: Any, size: int) -> None:
        super().__init__(blocksize, fetcher, size)
        self._data, self._start, self._in_a_row = b"", 0, 0

    def _fetch(self, start: int | None, stop: int | None) -> bytes:
        start, stop = start or 0, self.size if stop is None else min(stop, self.size)
        if start >= stop:
            return b""
        end = self._start + len(self._data)
        if not self._start <= start <= end:
            self._data, self._start, self._in_a_row, end = b"", start, 0, start
        if stop > end:
            ahead = min(max(self._in_a_row, _LEAST_BYTES), _MOST_BYTES) if self._in_a_row else 0
            fetched = self.fetcher(end, min(max(stop, end + ahead), self.size))
            self._data, self._start = self._data[start - self._start :] + fetched, start
            self._in_a_row += len(fetched)
        return self._data[start - self._start : stop - self._start]


def limit_read_ahead(file: Any) -> None:
    """Leaves other caches alone: the user's choice, and gcsfs's, which adapts by itself and has tasks to end."""
    cache = getattr(file, "cache", None)
    if isinstance(cache, BaseCache) and cache.name.startswith("readahead"):
        file.cache = GrowingReadAhead(cache.blocksize, cache.fetcher, cache.size)
