"""A class with its arguments, checked against its signature by jsonargparse, and ready to be built."""

from __future__ import annotations

import dataclasses
import inspect
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from stepwell.cli.train import classes, hints, jsonargparse_fixes
from stepwell.cli.train.layers import ARGUMENTS, CLASS, EARLIER, UNCHECKED, Word, plain
from stepwell_runtime.api import MisconfigurationException, nearest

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
        self.role = role
        self.where = where
        name = plain(given.pop(CLASS))
        replaced = plain(given.get(EARLIER, {}).get(CLASS))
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
            annotation = getattr(described.get(key), "annotation", None)
            self._given[key] = _checked(value, annotation, f"{where}.{key}")
            if isinstance(value, str) and hints.is_text_or_number(annotation):
                self._untyped.add(key)  # jsonargparse would make 7 of a quoted "007".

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
        with jsonargparse_fixes.quietly():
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
        with jsonargparse_fixes.quietly():
            # Read by the rules that it was written by, under which 1e3 is text.
            dumped = jsonargparse_fixes.steady(
                yaml.safe_load(parser.dump(parsed.clone(), skip_validation=True)), parsed
            )
        for part in self.where.split("."):
            dumped = (dumped or {}).get(part)
        defaults = hints.parameters(self.kind)
        arguments = {
            key: value
            for key, value in (dumped or {}).items()
            if key in self._given or jsonargparse_fixes.can_be_written(value, defaults.get(key))
        }
        arguments.update({key: resolved(value) for key, value in own.items()})
        described = {CLASS: self.name, ARGUMENTS: arguments, UNCHECKED: self._unchecked}
        return {key: value for key, value in described.items() if value}

    def build(self, *supplied: Any) -> Any:
        # Only what was given is passed, so that the class sees its own defaults, whatever they are.
        parser, parsed, own = self._parse(leave_out=set(self.parameters) - set(self._given))
        with jsonargparse_fixes.quietly():
            made = jsonargparse_fixes.instantiate(parser, parsed)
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
        with jsonargparse_fixes.quietly():
            self._add_to(parser, skip={*_SUPPLIED.get(self.role, ()), *own, *leave_out})
        typed = {key: value for key, value in self._given.items() if key not in own}
        values = {f"{self.where}.{key}": _for_parser(value) for key, value in typed.items()}
        for action in parser._actions:
            if action.dest in values and _replaces(typed[action.dest.rpartition(".")[2]], action.default):
                action.default = None
        try:
            with jsonargparse_fixes.quietly():
                return parser, parser.parse_object(values), own
        except ArgumentError as error:
            named = {
                key for key in self.parameters if re.search(rf'"{re.escape(f"{self.where}.{key}")}[".]', str(error))
            }
            # A default that doesn't fit its hint, as in `rate: int = 0.5`, is the class's own business.
            if defaults := named - {*self._given, *leave_out}:
                return self._parse({*leave_out, *defaults})
            for inner in recipes_in([value for key, value in typed.items() if key in named]):
                inner._parse()  # Which names the very argument, if the fault is in one.
            raise MisconfigurationException(jsonargparse_fixes.brief(str(error))) from None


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
    types = list(hints.types_in(hint))
    if isinstance(value, list):
        items = [_checked(each, hint, f"{where}.{at}") for at, each in enumerate(value)]
        is_a_set = {set, frozenset} & set(types) and not {list, tuple} & set(types)
        return sorted(items, key=repr) if is_a_set else items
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
    earlier = value.get(EARLIER, {})
    value = {key: each for key, each in value.items() if key != EARLIER}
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


def _replaces(value: Any, default: Any) -> bool:
    """jsonargparse checks a default even so, and hands its arguments on, such as Adam's rate to RMSprop."""
    if not isinstance(value, Recipe):
        return not isinstance(value, dict)
    name = default.get(CLASS) if hasattr(default, "get") else default
    return str(name).rpartition(".")[2] != value.name.rpartition(".")[2]


def _is_a_librarys(kind: Any) -> bool:
    return str(getattr(kind, "__module__", "")).partition(".")[0] in _LIBRARIES
