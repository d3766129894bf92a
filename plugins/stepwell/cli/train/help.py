"""What `--KEY.help` prints."""

from __future__ import annotations

import inspect
import re
import textwrap
from collections.abc import Iterator
from enum import Enum
from typing import Any

from stepwell.cli.train import hints
from stepwell.cli.train.class_spec import Recipe, recipes_in
from stepwell.cli.train.config import FLAGS, OBJECT_FLAGS, Config
from stepwell.cli.train.layers import OBJECTS
from stepwell_runtime.api import MisconfigurationException, nearest

_WIDTH = 100


def help_for(key: str, name: str | None, config: Config) -> str:
    """The arguments of the class `name`, or else of those that the config has at `key`."""
    if key == "trainer":
        return "\n".join(f"--trainer.{flag}: {each.annotation}" for flag, each in FLAGS.items())
    given = list(recipes_in([config.objects, config.flags]))
    known = ["trainer", *OBJECTS, *(f"trainer.{flag}" for flag in OBJECT_FLAGS)]
    known += [place for each in given for place in (each.where, *(f"{each.where}.{arg}" for arg in each.parameters))]
    if key not in known:
        raise MisconfigurationException(f"There is no help for {key!r}.{nearest(key, known)}")
    if name is not None:
        found = [Recipe(name, key.rpartition(".")[2], key)]
    else:
        found = [each for each in given if re.fullmatch(rf"{re.escape(key)}(\.\d+)?", each.where)]
    if not found:
        raise MisconfigurationException(
            f"--{key}.help needs a class. Give a config that names one, or --{key}.help module.Class."
        )
    return "\n\n".join("\n".join(_lines(each)) for each in found)


def _lines(recipe: Recipe) -> Iterator[str]:
    # jsonargparse's own page lists every subclass of each type: hundreds of lines for one nn.Module.
    summary = inspect.cleandoc(recipe.kind.__doc__ or "").partition("\n\n")[0]
    yield textwrap.fill(f"{recipe.name}: {summary}" if summary else recipe.name, _WIDTH)
    actions = {each.dest: each for each in recipe.parser()[0]._actions}
    parameters = hints.parameters(recipe.kind)
    for key in recipe.parameters:
        option = f"{recipe.where}.{key}"
        yield f"  --{option}{_typed(parameters[key]) if key in parameters else ''}"
        if about := getattr(actions.get(option), "help", None):
            about = " ".join(about.replace("%%", "%").replace("_EMPTY_HELP_", "").split())
            yield from textwrap.wrap(about, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 6)


def _typed(parameter: inspect.Parameter) -> str:
    hint: Any = parameter.annotation
    text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
    text = re.sub(r"^Optional\[(.*)\]$", r"\1 | None", text)
    typed = "" if hint is parameter.empty else ": " + re.sub(r"\b(?:[A-Za-z_]\w*\.)+(?=[A-Z])", "", text)
    default = parameter.default
    shown = default.__name__ if inspect.isclass(default) or inspect.isroutine(default) else repr(default)
    shown = default.name if isinstance(default, Enum) else shown
    return f"{typed} (required)" if default is parameter.empty else f"{typed} = {shown}"
