"""A checkpoint's weights as a safetensors file."""

from __future__ import annotations

import os
from collections.abc import Iterator

import torch
from safetensors import SafetensorError
from safetensors.torch import save

from stepwell import storage
from stepwell.checkpoints.format import files
from stepwell.checkpoints.names import uncompiled
from stepwell.cli.checkpoint import summary
from stepwell.cli.train import paths
from stepwell_runtime.api import MisconfigurationException, nearest


def export(source: str, target: str, prefix: str, force: bool) -> Iterator[str]:
    """Writes `target`, whole or not at all, and says what it holds."""
    _check_target(source, target, force)
    checkpoint = summary.load(source).checkpoint
    named = {uncompiled(str(key)): value for key, value in checkpoint["state_dict"].items()}
    start = f"{prefix.removesuffix('.')}." if prefix else ""
    chosen = {key.removeprefix(start): value for key, value in named.items() if key.startswith(start)}
    if prefix and not chosen:
        modules = {key.rsplit(".", cut)[0] for key in named for cut in range(1, key.count(".") + 1)}
        raise MisconfigurationException(f"No weight's name begins with {start!r}.{nearest(prefix, modules)}")
    tensors = {}
    seen = set()
    for key, value in chosen.items():
        if isinstance(value, torch.Tensor):
            value = value.to_dense().resolve_conj().contiguous()
            # The format has no ties. With a copy under each name, a strict load_state_dict takes the file.
            memory = value.untyped_storage().data_ptr()
            tensors[key] = value.clone() if memory in seen else value
            seen.add(memory)
    metadata: dict[str, str] = {key: str(checkpoint[key]) for key in ("epoch", "global_step") if key in checkpoint}
    metadata["format"] = "pt"
    try:
        data = save(tensors, metadata)
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise MisconfigurationException(f"safetensors can't hold these weights: {error}") from None
    try:
        storage.write(storage.normalize(target), lambda file: file.write(data))
    except OSError as error:
        raise MisconfigurationException(f"{target} can't be written: {error.strerror or error}.") from None
    yield f"Wrote {len(tensors):,} tensors to {target}."
    yield from (f"Left out {key}, which isn't a tensor." for key in chosen if key not in tensors)
    if frozen := checkpoint.get(files.FROZEN):
        yield f"The checkpoint holds only the weights that were trained, so {len(frozen):,} frozen ones are missing."
    if torn := checkpoint.get(files.HEADER, {}).get("torn"):
        yield f"The checkpoint is torn: it was saved when {torn}."


def _check_target(source: str, target: str, force: bool) -> None:
    origin, path = (
        os.path.realpath(each) if storage.is_local(each) else each for each in map(storage.normalize, (source, target))
    )
    if path == origin or path.startswith(storage.join(origin, "")):
        raise MisconfigurationException(f"{target} is the checkpoint itself, or inside it. Name another file.")
    paths.check_file(target)
    if not force and storage.exists(path):
        raise MisconfigurationException(f"{target} exists. Name another file, or give --force to replace it.")
