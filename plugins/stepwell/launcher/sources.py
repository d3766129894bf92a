"""Digests of the files that decide what a script computes: its own code, and those that it is given by name."""

from __future__ import annotations

import functools
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping

#: Of a larger file, only this many evenly spaced blocks are read.
_BLOCKS, _BLOCK_BYTES = 16, 1 << 16


def digest_of(path: str) -> str | None:
    """`None` unless `path` is an ordinary file. Reading a pipe would take its data from the script."""
    try:
        if not os.path.isfile(path) or path.startswith(("/dev/", "/proc/", "/sys/")):
            return None
        size = os.path.getsize(path)
        digest = hashlib.sha256(str(size).encode())
        with open(path, "rb") as file:
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
    except OSError:
        return None
    return digest.hexdigest()[:16]


#: Editing a file doesn't change the code of a process that has imported it.
first_digest_of = functools.cache(digest_of)


def digests_of(names: Iterable[str]) -> dict[str, str]:
    """For those of `names` that are files, by their absolute paths."""
    return {path: digest for path in map(os.path.abspath, names) if (digest := digest_of(path))}


def imported(began: float) -> dict[str, str]:
    """The script, and the modules that are neither Python's own, nor installed, nor generated since `began`."""
    paths = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    installed = tuple(os.path.join(each, "") for each in paths)
    found = {}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), type(sys)):  # Some objects there only claim to be modules, as cffi's do.
            continue
        # Not `getattr`, which would have a lazy module imported.
        path = object.__getattribute__(module, "__dict__").get("__file__")
        if not isinstance(path, str) or path.startswith(installed) or not os.path.isabs(path):
            continue
        if "site-packages" in path or name.partition(".")[0] in ("stepwell", "stepwell_runtime", "torch"):
            continue
        beside_the_script = path.startswith(os.path.join(sys.path[0], ""))
        if (digest := first_digest_of(path)) and (beside_the_script or _is_older(path, began)):
            found[path] = digest
    return found


def _is_older(path: str, moment: float) -> bool:
    return os.path.exists(path) and os.path.getmtime(path) < moment


def edited(code: Mapping[str, str]) -> list[str]:
    """A module that is gone doesn't count: if that matters, the one that imported it has changed."""
    return [path for path, digest in code.items() if first_digest_of(path) not in (digest, None)]


def changed(inputs: Mapping[str, str]) -> list[str]:
    return [path for path, digest in inputs.items() if digest_of(path) not in (digest, None)]
