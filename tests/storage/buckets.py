"""Stand-ins for buckets, over a folder of the disk: behind a URL, and mounted. Each refuses what the real one does."""

import builtins
import errno
import fcntl
import io
import os
from collections import Counter
from pathlib import Path
from typing import ClassVar

import fsspec
from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile

from stepwell.storage import atomic, mounts

#: Lines of /proc/self/mounts. A sandbox shows a mount of Mountpoint for S3 as the last.
MOUNTS = {
    "mountpoint": "mountpoint-s3 {} fuse rw 0 0",
    "gcsfuse": "my-bucket {} fuse.gcsfuse rw 0 0",
    "unnamed": "none {} 9p rw 0 0",
}


class Objects(fsspec.AbstractFileSystem):
    """It overwrites when asked to append, as gcsfs does, and reads 50 MB ahead, as s3fs does."""

    protocol, root_marker = "objects", "/"
    disk = LocalFileSystem(auto_mkdir=True)
    #: The bytes that went "up" and "down", and the "fetches".
    traffic: ClassVar[Counter] = Counter()

    def ls(self, path, detail=True, **options):
        return self.disk.ls(self._strip_protocol(path), detail)

    def info(self, path, **options):
        return self.disk.info(self._strip_protocol(path))

    def _open(self, path, mode="rb", **options):
        if mode == "xb" and self.exists(path):
            raise FileExistsError(path)
        return _Object(self, path, "rb" if mode == "rb" else "wb", block_size=50 << 20)

    def cp_file(self, path, target, **options):
        self.disk.cp_file(path, target)

    def rm_file(self, path):
        (os.rmdir if os.path.isdir(path) else os.remove)(path)


class _Object(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = Objects.disk.cat_file(self.path, start, end)
        Objects.traffic.update(down=len(data), fetches=1)
        return data

    def _upload_chunk(self, final=False):
        if final:
            Objects.traffic["up"] += self.buffer.tell()
            atomic.write_bytes(self.path, self.buffer.getvalue())
        return final


def make(kind, folder, monkeypatch):
    """The path or URL of a bucket of this kind, whose objects are the files in `folder`."""
    folder = Path(folder).resolve()
    folder.mkdir(exist_ok=True)
    if kind != "url":
        _mount(kind, folder, monkeypatch)
        return str(folder)
    fsspec.register_implementation("objects", Objects, clobber=True)
    monkeypatch.setattr(atomic, "_OBJECT_STORES", {*atomic._OBJECT_STORES, "objects"})
    Objects.traffic.clear()
    return f"objects://{folder}"


def _mount(kind, folder, monkeypatch):
    table = folder.with_name(f"mounts-{os.getpid()}")
    table.write_text("/dev/sda / ext4 rw 0 0\n" + MOUNTS[kind].format(str(folder).replace(" ", r"\040")) + "\n")
    monkeypatch.setattr(mounts, "TABLE", str(table))
    mounts._served_mount_of.cache_clear()

    def inside(path):
        path = os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.path.abspath(os.fsdecode(path))
        return path.startswith(f"{folder}/")

    def refuse(owner, name, number, when=lambda *_, **__: True):
        plain = getattr(owner, name)

        def call(path, *args, **kwargs):
            where = path.fileno() if hasattr(path, "fileno") else path
            if inside(where) and when(where, *args, **kwargs):
                raise OSError(number, f"{name}: {os.strerror(number)}", str(path))
            return plain(path, *args, **kwargs)

        monkeypatch.setattr(owner, name, call)

    for name in ("link", "symlink", "chmod"):
        refuse(os, name, errno.ENOSYS)
    for name in ("flock", "lockf"):
        refuse(fcntl, name, errno.ENOSYS)
    if kind == "gcsfuse":
        refuse(os, "rename", errno.EMFILE, lambda path, *_: os.path.isdir(path))
        # It can append, but at the price of an upload of the whole file.
        refuse(builtins, "open", errno.EPERM, lambda path, mode="r", *_, **__: "a" in mode and os.path.exists(path))
        return
    for name in ("rename", "replace", "ftruncate", "truncate", "pwrite"):
        refuse(os, name, errno.ENOSYS)
    for owner in (builtins, io):
        refuse(owner, "open", errno.EPERM, lambda path, mode="r", *_, **__: {*mode} & {*"wa+"} and os.path.exists(path))
    refuse(os, "open", errno.EPERM, lambda path, flags, *_, **__: flags & os.O_ACCMODE and os.path.exists(path))
