"""A class with its arguments, checked against its signature by jsonargparse, and ready to be built."""

from __future__ import annotations

import dataclasses
import inspect
import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.cli import classes, hints
from stepwell.cli.layers import ARGUMENTS, CLASS, EARLIER, UNCHECKED, Word, plain
from stepwell_runtime.errors import MisconfigurationException, nearest

#: The parameters that the command fills in.
_SUPPLIED = {"optimizer": {"params"}, "lr_scheduler": {"optimizer"}}
#: What `configure_optimizers` says about a scheduler, beside the scheduler itself.
SCHEDULING = ("interval", "frequency", "monitor")
_LIBRARIES = ("torch", "stepwell", "lightning", "pytorch_lightning")


class Recipe:
    """`where` is its place in the config, and `role` the key that decides where a short name is looked for."""

    def __init__(self, given: Any, role: str, where: str) -> None:
        given = dict(given) if isinstance(given, dict) else {CLASS: plain(given)}
        if CLASS not in given:
            misspelt = next((key for key in given if nearest(str(key), [CLASS]) and "class" in str(key)), None)
            hint = f"Did you mean {CLASS!r} for {misspelt!r}?" if misspelt else f"Add '{CLASS}: module.Class' to it."
            raise MisconfigurationException(f"{where} doesn't say which class to build. {hint}")
        self.role, self.where = role, where
        name, replaced = plain(given.pop(CLASS)), plain(given.get(EARLIER, {}).get(CLASS))
        if replaced and "." not in str(name):
            with suppress(MisconfigurationException):
                classes.find(replaced, role, where)  # Imports its module, where a short name may be too.
        self.kind, self.name = classes.find(name, role, where)
        self._unchecked = plain(given.pop(UNCHECKED, None)) or {}
        if not isinstance(self._unchecked, dict):
            raise MisconfigurationException(f"{where}.{UNCHECKED} must hold names and their values.")
        _, self.parameters = self.parser()
        earlier = {key: value for key, value in given.pop(EARLIER, {}).items() if key in self.parameters}
        self._given = {**earlier, **given}
        self._given.update({key: self._unchecked.pop(key) for key in self.parameters if key in self._unchecked})
        if role == "strategy" and _is_a_librarys(self.kind):
            self._sort_strategy_options()
        signature = hints.signature(self.kind)
        takes_more = any(each.kind is each.VAR_KEYWORD for each in signature.values())
        more = f" Those for its **kwargs go under {UNCHECKED}." if takes_more and not _is_a_librarys(self.kind) else ""
        beside = SCHEDULING if where == "lr_scheduler" else ()
        check_keys(self._given, [*self.parameters, *beside], self.name, where, more)
        described = hints.parameters(self.kind)
        self._untyped = {key for key, each in described.items() if each.annotation in (each.empty, Any, "Any")}
        for key, value in self._given.items():
            if key in described and plain(value) is None and not _is_a_librarys(self.kind):
                _check_null(described[key], f"{where}.{key}")
            self._given[key] = _checked(value, getattr(described.get(key), "annotation", None), f"{where}.{key}")

    def _sort_strategy_options(self) -> None:
        """Lightning's files list its own machinery as null, and give torch's options for DDP beside the others."""
        self._given = {key: value for key, value in self._given.items() if plain(value) is not None}
        if self.kind.__name__ == "DDP":
            torchs = hints.signature(DistributedDataParallel).keys() - {"module", *self.parameters}
            self._unchecked.update({key: plain(self._given.pop(key)) for key in sorted(torchs & self._given.keys())})

    def parser(self) -> tuple[ArgumentParser, list[str]]:
        """Made anew each time, since a recipe may be pickled for other processes and a parser can't be."""
        parser = ArgumentParser(exit_on_error=False, add_help=False, usage=self.name)
        add = parser.add_class_arguments if inspect.isclass(self.kind) else parser.add_function_arguments
        supplied = _SUPPLIED.get(self.role, set())
        with _quietly():
            added = add(self.kind, self.where, fail_untyped=False, skip=set(supplied))
        found = (each.removeprefix(f"{self.where}.").partition(".")[0] for each in added)
        named = (key for key, each in hints.signature(self.kind).items() if each.kind not in hints.STARRED)
        names = list(dict.fromkeys(found))
        #: jsonargparse leaves out parameters whose names or types it doesn't support.
        self._skipped = {key for key in named if key not in (*names, *supplied)}
        return parser, [*names, *sorted(self._skipped)]

    def resolved(self) -> dict[str, Any]:
        """As a config has it, with the defaults filled in."""
        parser, parsed, own = self._parse()
        with _quietly():
            # Read by the rules that it was written by, under which 1e3 is text.
            dumped = yaml.safe_load(parser.dump(parsed, skip_validation=True))
        for part in self.where.split("."):
            dumped = (dumped or {}).get(part)
        defaults = hints.parameters(self.kind)
        arguments = {
            key: value
            for key, value in (dumped or {}).items()
            if key in self._given or _can_be_written(value, defaults.get(key))
        }
        arguments.update({key: resolved(value) for key, value in own.items()})
        described = {CLASS: self.name, ARGUMENTS: arguments, UNCHECKED: self._unchecked}
        return {key: value for key, value in described.items() if value}

    def build(self, *supplied: Any) -> Any:
        # Only what was given is passed, so that the class sees its own defaults, whatever they are.
        parser, parsed, own = self._parse(leave_out=set(self.parameters) - set(self._given))
        with _quietly():
            made = _instantiate(parser, parsed)
        arguments = {key: made[f"{self.where}.{key}"] for key in self._given if key not in own}
        arguments.update({key: built(value) for key, value in own.items()})
        try:
            return self.kind(*supplied, **arguments, **self._unchecked)
        except (MisconfigurationException, TypeError, ValueError) as error:
            if not (isinstance(error, MisconfigurationException) or _is_a_librarys(self.kind)):
                raise
            raise MisconfigurationException(f"{self.where}: {error}") from None

    def _add_to(self, parser: ArgumentParser, skip: set[Any]) -> None:
        if inspect.isclass(self.kind):
            parser.add_class_arguments(self.kind, self.where, fail_untyped=False, skip=skip, instantiate=False)
        else:
            parser.add_function_arguments(self.kind, self.where, fail_untyped=False, skip=skip)

    def _parse(self, leave_out: Collection[str] = ()) -> tuple[ArgumentParser, Any, dict[str, Any]]:
        """The parser, what it makes of the arguments that have types, and the other arguments."""
        own = {key: plain(value) for key, value in self._given.items() if key in self._untyped | self._skipped}
        signature = hints.signature(self.kind)
        for key, each in signature.items():
            if key in self.parameters and key not in self._given and each.default is each.empty:
                raise MisconfigurationException(f"{self.name} needs {key}. Give it as --{self.where}.{key}=VALUE.")
        parser = ArgumentParser(exit_on_error=False, add_help=False)
        with _quietly():
            self._add_to(parser, skip={*_SUPPLIED.get(self.role, ()), *own, *leave_out})
        typed = {key: value for key, value in self._given.items() if key not in own}
        values = {f"{self.where}.{key}": _for_parser(value) for key, value in typed.items()}
        for value in typed.values():
            if isinstance(value, Recipe):
                value._forget_other_class(parser)
        try:
            with _quietly():
                return parser, parser.parse_object(values), own
        except ArgumentError as error:
            for inner in recipes_in([value for key, value in typed.items() if f'"{self.where}.{key}"' in str(error)]):
                inner._parse()  # Which names the very argument, if the fault is in one.
            raise MisconfigurationException(_brief(str(error))) from None

    def _forget_other_class(self, parser: ArgumentParser) -> None:
        """jsonargparse would hand the default class's arguments on to this one, such as Adam's rate to RMSprop."""
        for action in parser._actions:
            default = action.default.get(CLASS) if hasattr(action.default, "get") else action.default
            if action.dest == self.where and str(default).rpartition(".")[2] != self.name.rpartition(".")[2]:
                action.default = None


def check_keys(given: Collection[Any], known: Collection[str], owner: str, where: str, more: str = "") -> None:
    for key in given:
        if key not in known:
            hint = nearest(str(key), [*known, ARGUMENTS]) or f" It takes {', '.join(known) or 'none'}."
            raise MisconfigurationException(f"{where}.{key}: {owner} has no argument {key!r}.{hint}{more}")


def resolved(value: Any) -> Any:
    return _each_recipe(value, Recipe.resolved)


def built(value: Any) -> Any:
    return _each_recipe(value, Recipe.build)


def recipes_in(value: Any) -> Iterator[Recipe]:
    """Those at any depth, each before the ones in its arguments."""
    if isinstance(value, Recipe):
        yield value
        value = value._given
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from recipes_in(each)


def _each_recipe(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each_recipe(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_each_recipe(each, change) for each in value]
    return change(value) if isinstance(value, Recipe) else value


def _checked(value: Any, hint: Any, where: str) -> Any:
    """`value` with recipes for the objects in it, so that a wrong key is found at any depth."""
    if isinstance(value, list):
        return [_checked(each, hint, f"{where}.{at}") for at, each in enumerate(value)]
    types = list(hints.types_in(hint))
    if isinstance(value, Word):
        only_text = str in types and not {int, float, bool} & set(types) and value.value is not None
        return value.text if only_text else value.value
    if isinstance(value, str) and re.fullmatch(r"[A-Z]\w+", value) and _role_of(types):
        value = {CLASS: value}
    if isinstance(value, str) and re.fullmatch(r"\w+(\.\w+)+", value) and _takes_only_layers(types):
        value = {CLASS: value}
    if not isinstance(value, dict):
        return value
    if CLASS in value:
        return Recipe(value, _role_of(types), where)
    inner: dict[str, Any] = {}
    earlier, value = value.get(EARLIER, {}), {key: each for key, each in value.items() if key != EARLIER}
    record: Any = next((each for each in types if dataclasses.is_dataclass(each)), None)
    if record is not None and not {dict, list} & set(types):
        inner = {key: each.annotation for key, each in hints.parameters(record).items()}
        value = {**earlier, **value}
        check_keys(value, [each.name for each in dataclasses.fields(record)], record.__name__, where)
    return {key: _checked(each, inner.get(key), f"{where}.{key}") for key, each in value.items()}


def _check_null(parameter: inspect.Parameter, where: str) -> None:
    """jsonargparse lets null through for any type, and a line that ends at its colon gives null."""
    types = set(hints.types_in(parameter.annotation))
    if types and parameter.default is not None and not types & {type(None), object, Any}:
        raise MisconfigurationException(
            f"{where} is empty or null, which its type doesn't allow. Give a value, or leave the key out."
        )


def _takes_only_layers(types: list[Any]) -> bool:
    classes = [each for each in types if each not in (type(None), list)]
    return bool(classes) and all(issubclass(each, nn.Module) for each in classes)


def _role_of(types: list[Any]) -> str:
    """A parameter such as `Callable[[Iterable], Optimizer]` takes a class whose first argument comes later."""
    names = {getattr(each, "__name__", "") for each in types}
    return "lr_scheduler" if "LRScheduler" in names else "optimizer" if "Optimizer" in names else ""


def _for_parser(value: Any) -> Any:
    def describe(recipe: Recipe) -> dict[str, Any]:
        return {CLASS: recipe.name, ARGUMENTS: _for_parser(recipe._given), UNCHECKED: dict(recipe._unchecked)}

    return _each_recipe(value, describe)


def _can_be_written(dumped: Any, parameter: inspect.Parameter | None) -> bool:
    """Whether a default would come back from a saved config as what it is."""
    if parameter is not None and parameter.annotation is parameter.empty:
        return bool(type(dumped) is type(parameter.default) and dumped == parameter.default)
    return not re.search("Unable to serialize|Conditional<|Unknown<| at 0x|<lambda>", str(dumped))


def _is_a_librarys(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in _LIBRARIES


def _instantiate(parser: Any, parsed: Any) -> Any:
    return (getattr(parser, "instantiate", None) or parser.instantiate_classes)(parsed)


def _brief(message: str) -> str:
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
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module="jsonargparse")
        yield
