"""Laying config files and options over each other, in the order given. Nothing here imports a user's class.

In the result, an object is one flat dict of its `class_path` and its arguments, without the level `init_args`.
"""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stepwell.cli.train import config_text
from stepwell.loggers import yaml_text
from stepwell_runtime.api import MisconfigurationException, nearest

CLASS = "class_path"
ARGUMENTS = "init_args"
UNCHECKED = "dict_kwargs"
#: What a dict has replaced. A class keeps those of the arguments that it takes too, and a dataclass keeps all.
EARLIER = "(earlier)"

COMMANDS = ("fit", "validate", "test", "predict")
OBJECTS = ("model", "data", "optimizer", "lr_scheduler")
CALL_OPTIONS = ("ckpt_path", "weights_only", "verbose", "return_predictions", "predictions")
KEYS = ("seed_everything", "trainer", *OBJECTS, *CALL_OPTIONS)
_OPTIONS = ("config", "print_config", "help")
_FILES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Word:
    """A single value from the command line. Only its parameter's type can tell whether 1.10 is a number."""

    text: str
    value: Any


@dataclass
class Request:
    settings: dict[str, Any] = field(default_factory=dict)
    print_config: bool = False
    skip_null: bool = False
    #: The key to describe, or "" for all.
    help: str | None = None
    #: The class to describe, if it isn't the config's.
    help_class: str | None = None


def read(command: str, words: Sequence[str]) -> Request:
    request = Request()
    left = list(words)
    while left:
        word = left.pop(0)
        option, equals, text = word.partition("=")
        name = {"-c": "config", "-h": "help"}.get(option, option.removeprefix("--"))
        if name == option and not re.match(r"-?[A-Za-z_]", word) and not word.endswith(_FILES):
            raise MisconfigurationException(f"{word!r} isn't an option. A list is one word, such as '[3, 4]'.")
        if name == option:
            hint = f"--config {word}" if word.endswith(_FILES) else f"--{word.lstrip('-')}"
            raise MisconfigurationException(f"{word!r} isn't an option. Did you mean {hint!r}?")
        given = bool(equals or (left and not left[0].startswith("--") and left[0] not in ("-c", "-h")))
        text = left.pop(0) if given and not equals else text
        if name == "print_config":
            if text not in ("", "skip_null"):
                raise MisconfigurationException(f"--print_config={text} is unknown. Give skip_null, or nothing.")
            request.print_config, request.skip_null = True, bool(text)
        elif name.rpartition(".")[2] == "help":
            request.help = name.rpartition(".")[0]
            if given and request.help in OBJECTS:
                _set(request.settings, request.help, text, ".")
            elif given:
                request.help_class = text
        elif not given:
            _check_key(name, _OPTIONS, request.settings)
            raise MisconfigurationException(f"{option} has no value. Give one, as in {option}=VALUE.")
        elif name == "config":
            _add_file(request.settings, text, command)
        else:
            _check_key(name, _OPTIONS, request.settings)
            _set(request.settings, name, _value_of(text, option), ".")
    return request


def plain(value: Any) -> Any:
    """`value`, with each word read as YAML."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key != EARLIER}
    if isinstance(value, list):
        return [plain(each) for each in value]
    return value.value if isinstance(value, Word) else value


def _value_of(text: str, option: str) -> Any:
    if text.startswith(("[", "{")) and text.endswith(("]", "}")) and not text.count("}-{"):
        return yaml_text.parse(text, option)
    try:
        value = yaml_text.parse(text, option) if text and "#" not in text else text
    except MisconfigurationException:
        return text
    return Word(text, value) if isinstance(value, int | float | None) else text


def _check_key(key: str, others: Sequence[str], settings: dict[str, Any]) -> None:
    first = key.partition(".")[0].removesuffix("+")
    if first in (*KEYS, *others):
        return
    from stepwell.trainer import Trainer  # Which imports torch, and so only for a mistake.

    # Most often a key is a level too high, or cut short.
    below = {name: settings[name] for name in OBJECTS if isinstance(settings.get(name), dict)}
    below["trainer"] = inspect.signature(Trainer).parameters
    meant = [f"{name}.{first}" for name, keys in below.items() if first in keys]
    meant += [each for each in KEYS if each.startswith(first) and len(first) > 2]
    hint = f" Did you mean {meant[0]!r}?" if meant else nearest(first, (*KEYS, *others))
    raise MisconfigurationException(f"{first!r} isn't a key of a config.{hint} The keys are {', '.join(KEYS)}.")


def _add_file(settings: dict[str, Any], path: str, command: str) -> None:
    found = config_text.read_file(os.path.expanduser(path))
    own = found.get(command) or {}
    if not isinstance(own, dict):
        raise MisconfigurationException(f"{path}: {command} must hold keys, such as 'trainer:'.")
    for key, value in (*found.items(), *own.items()):
        if key in (*COMMANDS, "subcommand"):
            continue
        try:
            _check_key(str(key), COMMANDS, settings)
        except MisconfigurationException as error:
            raise MisconfigurationException(f"{path}: {error}") from None
        _set(settings, key, value, os.path.dirname(path))


def _set(settings: dict[str, Any], key: str, value: Any, folder: str) -> None:
    if key in ("trainer", *OBJECTS) and isinstance(value, str) and value.endswith(_FILES):
        value = config_text.read_file(os.path.join(folder, value))
    if key == "trainer" and value is None:
        return  # A heading whose lines are all commented out.
    path = [part for part in key.split(".") if part != ARGUMENTS]
    settings.update(_assigned(settings, path, _flat(value), key))


def _flat(value: Any) -> Any:
    if isinstance(value, list):
        return [_flat(each) for each in value]
    if not isinstance(value, dict):
        return value
    flat = {key: _flat(each) for key, each in value.items()}
    if ARGUMENTS in flat and isinstance(flat[ARGUMENTS], dict | None):
        inner = flat.pop(ARGUMENTS) or {}
        return {**flat, **inner}
    return flat


def _assigned(old: Any, path: list[str], value: Any, key: str) -> Any:
    """`old`, with `value` laid over what is at `path`."""
    if not path:
        return _merged(old, value, key)
    name, rest = path[0], path[1:]
    if isinstance(old, list) and old:
        # Without an index, an option is for the item that was added last.
        at, rest = (int(name), rest) if name.isdecimal() else (len(old) - 1, path)
        if at >= len(old):
            raise MisconfigurationException(f"{key} names item {at} of a list whose last is {len(old) - 1}.")
        return [*old[:at], _assigned(old[at], rest, value, key), *old[at + 1 :]]
    old = {CLASS: old} if isinstance(old, str) else old if isinstance(old, dict) else {}
    if name == CLASS:
        return _merged(old, {CLASS: value}, key)
    if name.endswith("+") and not rest:
        return {**old, name[:-1]: [*_items(old.get(name[:-1])), *_items(value)]}
    return {**old, name: _assigned(old.get(name), rest, value, key)}


def _merged(old: Any, new: Any, key: str) -> Any:
    if isinstance(old, dict) and isinstance(new, str) and (CLASS in old or key in OBJECTS):
        new = {CLASS: new}
    if not isinstance(new, dict):
        return new
    if isinstance(old, str) and key in OBJECTS:
        old = {CLASS: old}
    merged: dict[Any, Any] = dict(old) if isinstance(old, dict) else {}
    if not (key in ("trainer", *OBJECTS) or CLASS in merged or CLASS in new or key.endswith(UNCHECKED)):
        # A dict that is a value is replaced whole, as a list is. Only its type can tell if it's a dataclass instead.
        return {**new, EARLIER: {**merged.pop(EARLIER, {}), **merged}} if merged else new
    if CLASS in new and merged.get(CLASS, new[CLASS]) != new[CLASS]:
        merged = {EARLIER: {**merged.pop(EARLIER, {}), **merged}}
    for name, value in new.items():
        if name == CLASS or not isinstance(name, str):
            merged[name] = value
        else:
            merged = _assigned(merged, [part for part in name.split(".") if part != ARGUMENTS], value, f"{key}.{name}")
    return merged


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if isinstance(plain(value), bool | None) else [value]
