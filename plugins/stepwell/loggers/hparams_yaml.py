"""hparams.yaml. Reading one runs no code."""

from __future__ import annotations

import os
from argparse import Namespace
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from stepwell.loggers.hparams import as_dict
from stepwell.storage import PathLike, read_text, write_text
from stepwell_runtime.api import MisconfigurationException


def save_hparams_to_yaml(path: PathLike, hparams: Any) -> None:
    """Writes a dict or a `Namespace` as YAML that any reader opens: tuples become lists, and paths text."""
    from stepwell.loggers import yaml_text

    text = yaml_text.dump(as_dict(hparams), _dialect()[1])
    write_text(path, lambda file: file.write(text))


def load_hparams_from_yaml(path: PathLike) -> dict[str, Any]:
    """Reads a file of `name: value` lines. Of Python's objects it builds only tuples, paths and namespaces."""
    from stepwell.loggers import yaml_text

    try:
        found = yaml_text.parse(read_text(path, yaml_text.MOST_BYTES), os.fspath(path), _dialect()[0])
    except MisconfigurationException as error:
        raise ValueError(
            f"{error} Hyperparameters are `name: value` lines of numbers, text, lists and dicts."
        ) from None
    found = vars(found) if isinstance(found, Namespace) else {} if found is None else found
    if not isinstance(found, dict):
        raise ValueError(f"{os.fspath(path)} holds {found!r:.80}. Hyperparameters are one set of `name: value` lines.")
    return found


@cache
def _dialect() -> tuple[Any, Any]:
    """The YAML of configs, with the few objects that Lightning writes. Imported late, since most runs read none."""
    from stepwell.loggers import yaml_text

    class Loader(yaml_text.Loader):
        pass

    class Dumper(yaml_text.Dumper):
        pass

    Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))
    builders: dict[str, Any] = {
        "tuple": lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),
        "object:argparse.Namespace": lambda loader, node: Namespace(**loader.construct_mapping(node, deep=True)),
    }
    for kind in ("PosixPath", "WindowsPath", "_local.PosixPath", "_local.WindowsPath"):
        builders[f"object/apply:pathlib.{kind}"] = lambda loader, node: Path(*map(str, loader.construct_sequence(node)))
    for tag, build in builders.items():
        Loader.add_constructor(f"{yaml_text.TAG}python/{tag}", build)
    return Loader, Dumper
