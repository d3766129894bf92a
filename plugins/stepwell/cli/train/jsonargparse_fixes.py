"""Making jsonargparse's dumps, errors and warnings fit for a config that is saved, compared and read by people."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jsonargparse import Namespace


def steady(dumped: Any, parsed: Any) -> Any:
    """`dumped` with sets sorted, whose order is another in each process, and with text that is still text."""
    parsed = vars(parsed) if isinstance(parsed, Namespace) else parsed
    if isinstance(dumped, dict) and isinstance(parsed, dict):
        # A Namespace marks the keys that are named like its methods.
        parsed = {key.lstrip("\u200b") if isinstance(key, str) else key: each for key, each in parsed.items()}
        return {key: steady(each, parsed.get(key)) for key, each in dumped.items()}
    if isinstance(dumped, list) and isinstance(parsed, set | frozenset):
        return sorted(dumped, key=repr)
    if isinstance(dumped, list) and isinstance(parsed, list | tuple) and len(dumped) == len(parsed):
        return list(map(steady, dumped, parsed))
    return parsed if type(parsed) is str else dumped


def can_be_written(dumped: Any, parameter: inspect.Parameter | None) -> bool:
    """Whether a default would come back from a saved config as what it is."""
    if parameter is not None and parameter.annotation is parameter.empty:
        return bool(type(dumped) is type(parameter.default) and dumped == parameter.default)
    return not re.search("Unable to serialize|Conditional<|Unknown<| at 0x|<lambda>", str(dumped))


def instantiate(parser: Any, parsed: Any) -> Any:
    return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed)


def brief(message: str) -> str:
    """jsonargparse's account of a value that doesn't fit, on one line."""
    message = re.sub(r"<class '([\w.]+)'>", r"\1", " ".join(message.split()))
    message = re.sub(r"Does not validate against any of the Union subtypes Subtypes: .*? Errors: - ", "", message)
    message = re.sub(
        r" Given value type: \S+ Given value:",
        ". Got value:",
        re.sub(r" - Expected a NoneType|Expected a NoneType - ", "", message),
    )
    message = re.sub(r"\.? Got value: (Namespace\(|\{'class_path').*", "", message.replace(" - Expected", ", or"))
    if re.search(r"Expected a str\. Got value: (True|False|[-\d.e]+)$", message):
        message += ". Put it in quotes, or YAML takes it for a number, or no and off for false"
    return re.sub(r'^Parser key "([^"]+)":', r"\1:", message) + "."


@contextmanager
def quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="jsonargparse")
        yield
