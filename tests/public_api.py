"""What users may rely on, as read from the code. `python -m tests.public_api` adds what is new to the pin.

An entry maps a name to a list: a callable's parameters, or else facts that must all stay true.
"""

import argparse
import dataclasses
import inspect
import json
import re
import runpy
import sys
from enum import Enum
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import stepwell as sw
from stepwell.cli.main import make_parser
from stepwell.cli.train import layers
from stepwell.events import Event
from stepwell.inspector.commands import Commands
from stepwell.ui.server import make_app

PIN = Path(__file__).with_suffix(".json")
reference = SimpleNamespace(**runpy.run_path(str(PIN.parents[1] / "docs" / "generate.py")))

#: The documented attributes of a trainer that are neither flags nor properties.
ATTRIBUTES = (
    *("bus", "state", "module", "model", "datamodule", "current_epoch", "global_step", "should_stop", "ranks"),
    *("fit_loop", "validate_loop", "test_loop", "predict_loop", "precision_plugin", "checkpoint_connector", "control"),
)
#: The documented methods of its parts that aren't exported.
METHODS = ("data.reload", "generators.add", "generators.read", "generators.write", "optimization.configure")


def spelled(function, bound):
    """The parameters as Python writes them, with "/" and "*"."""
    given, words = reference.public_parameters(function, bound), []
    for at, each in enumerate(given):
        if each.kind is each.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(reference.readable(str(each)))
        if each.kind is each.POSITIONAL_ONLY and all(later.kind is not each.kind for later in given[at + 1 :]):
            words.append("/")
    return words


def of_class(name, kind, exported):
    yield f"{name} is a", [base.__name__ for base in kind.__mro__[1:] if base in exported or is_an_error(base)]
    if issubclass(kind, Enum):
        yield f"{name} has", [f"{each.name}={each.value!r}" for each in kind]
    elif issubclass(kind, Event):
        yield f"{name} opens", [f"{field} at {state}" for field, states in kind.OPEN.items() for state in states]
    elif dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        fields = getattr(kind, "_fields", None) or [each.name for each in dataclasses.fields(kind)]
        yield f"{name} has", [each for each in fields if not each.startswith("_")]
    for member, value, bound in reference.public_members(kind, exported):
        if isinstance(value, property):
            yield f"{name}.{member}", ["read", "write"] if value.fset and not issubclass(kind, Event) else ["read"]
        else:
            yield f"{name}.{member}()", spelled(value, bound)


def is_an_error(kind):
    return kind.__module__ == "builtins" and issubclass(kind, Exception)


def exports():
    named = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in reference.packages()
        for name in package.__all__
    }
    exported, first_names = [each for each in named.values() if callable(each)], {}
    for name, thing in named.items():
        if (first := first_names.setdefault(id(thing), name)) != name:
            yield name, [f"is {first}"]
            continue
        yield name, ["exists"]
        if reference.is_called_by_users(thing):
            is_class = isinstance(thing, type)
            yield f"{name}()", spelled(thing.__init__ if is_class else thing, is_class)
        if isinstance(thing, type):
            yield from of_class(name, thing, exported)


def of_a_trainer():
    trainer = sw.Trainer(accelerator="cpu")
    names = (*inspect.signature(sw.Trainer).parameters, *ATTRIBUTES)
    yield "stepwell.Trainer has", sorted(name for name in names if name in vars(trainer))
    for path in METHODS:
        yield f"stepwell.Trainer.{path}()", spelled(attrgetter(path)(trainer), False)
    yield "snapshot", sorted(snapshot := trainer.snapshot())
    yield "snapshot of a machine", sorted(snapshot["machines"]["train_batch"])
    for name, signal in trainer.bus.namespace.items():
        yield f"signal {name}", [kind.__name__ for kind in signal.event_type.__mro__ if issubclass(kind, Event)]


def commands(parser, name):
    words = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from commands(inner, f"{name} {command}")
        words += action.option_strings
    yield f"command {name}", words or ["exists"]


def from_outside():
    yield from commands(make_parser(), "stepwell")
    yield "config keys", list(layers.KEYS)
    for name in ("snapshot", "pause", "step", "resume", "stop", "save", "set"):
        yield f"inspector {name}()", spelled(getattr(Commands, f"_{name}"), True)
    yield "routes", sorted(f"{each.method} {each.resource.canonical}" for each in make_app("TOKEN").router.routes())


def present():
    entries = (*exports(), *of_a_trainer(), *from_outside())
    return {name: words for name, words in entries if words or name.endswith("()")}


def pinned():
    return json.loads(PIN.read_text(encoding="utf-8"))


def takes_every_call(old, new):
    """Whether each call that the parameters `old` took means the same to `new`."""

    def positional(words):
        return words[: next((at for at, word in enumerate(words) if word.startswith("*")), len(words))]

    before, now = positional(old), positional(new)
    takes_any_number = any(re.match(r"\*\w", word) for word in old)
    in_place = now == before if takes_any_number else now[: len(before)] == before
    optional = all("=" in word or word.startswith("*") for word in new if word not in old)
    return in_place and optional and set(old) - {"*"} <= set(new)


def inherited(entries):
    """The members that each class has from its exported bases, the nearest base last."""
    classes = {name.rpartition(".")[2]: name for name, words in reversed(entries.items()) if words == ["exists"]}
    for name, bases in entries.items():
        kind = name.removesuffix(" is a")
        for base in reversed(bases) if kind != name else ():
            prefix = f"{classes[base]}." if base in classes else f"{base}."
            yield from (
                (f"{kind}.{key[len(prefix) :]}", words) for key, words in entries.items() if key.startswith(prefix)
            )


def broken(old, new):
    """The entries of `old` that a program could no longer rely on."""
    new = {**dict(inherited(new)), **new}
    return [
        f"{name}: was {words}, is {new.get(name, 'gone')}"
        for name, words in old.items()
        if name not in new
        or not (takes_every_call(words, new[name]) if name.endswith("()") else set(words) <= set(new[name]))
    ]


if __name__ == "__main__":
    found = present()
    if problems := broken(pinned(), found):
        sys.exit("\n".join(["These would break users' programs:", *problems]))
    lines = (f"{json.dumps(name)}: {json.dumps(words)}" for name, words in sorted(found.items()))
    PIN.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
