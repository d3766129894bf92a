"""hparams.yaml. Reading one runs no code."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from stepwell.loggers.files import PathLike, read_text, replacing
from stepwell.loggers.hparams import as_dict

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 1e-3 for text, but nobody who types it means that.
_EXPONENT = re.compile(r"^[-+]?(?:\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


def save_hparams_to_yaml(path: PathLike, hparams: Any) -> None:
    """Writes a dict or a `Namespace` as YAML that any reader opens: tuples become lists, and paths text."""
    import yaml

    text = yaml.dump(as_dict(hparams), Dumper=_dialect()[1], allow_unicode=True, sort_keys=False)
    with replacing(path) as file:
        file.write(text)


def load_hparams_from_yaml(path: PathLike) -> dict[str, Any]:
    """Reads a file of `name: value` lines. Of Python's objects it builds only tuples, paths and namespaces."""
    import yaml

    try:
        documents = [each for each in yaml.load_all(read_text(path), Loader=_dialect()[0]) if each is not None]
    except yaml.YAMLError as error:
        raise ValueError(
            f"{os.fspath(path)} can't be read as hyperparameters: {error}\n"
            "Keep to `name: value` lines, indented with spaces, of numbers, text, lists and dicts."
        ) from None
    found: Any = documents[0] if len(documents) == 1 else documents or {}
    found = vars(found) if isinstance(found, Namespace) else found
    if not isinstance(found, dict):
        raise ValueError(f"{os.fspath(path)} holds {found!r:.80}. Hyperparameters are one set of `name: value` lines.")
    return found


@cache
def _dialect() -> tuple[Any, Any]:
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.tag != _TAG + "merge":
                    if (key.tag, key.value) in seen:
                        raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
                    seen.add((key.tag, key.value))
            return super().construct_mapping(node, deep)

    class Dumper(yaml.SafeDumper):
        pass

    for side in (Loader, Dumper):
        side.add_implicit_resolver(_TAG + "float", _EXPONENT, list("-+.0123456789"))
    Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))
    builders: dict[str, Any] = {
        "tuple": lambda loader, node: tuple(loader.construct_sequence(node, deep=True)),
        "object:argparse.Namespace": lambda loader, node: Namespace(**loader.construct_mapping(node, deep=True)),
    }
    for kind in ("PosixPath", "WindowsPath", "_local.PosixPath", "_local.WindowsPath"):
        builders[f"object/apply:pathlib.{kind}"] = lambda loader, node: Path(*map(str, loader.construct_sequence(node)))
    for tag, build in builders.items():
        Loader.add_constructor(f"{_TAG}python/{tag}", build)
    return Loader, Dumper
