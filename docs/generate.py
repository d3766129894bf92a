"""Rewrites the parts of the docs that come from the code: `python docs/generate.py`.

Such a part stands between `<!-- generated: name -->` and `<!-- end -->`, where `name` is a key of `PARTS`.
It also runs `overloads.py`, which writes the types of `on`.
"""

import inspect
import pkgutil
import re
import runpy
import textwrap
from enum import Enum
from importlib import import_module
from pathlib import Path

import stepwell as sw
from stepwell.hooks.table import HOOKS
from stepwell.orders import Slot
from stepwell_runtime.fsm import specs
from stepwell_runtime.fsm.table import new_table

DOCS = Path(__file__).parent
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

#: What the vocabulary doesn't describe. A machine or signal that is missing here is an error.
PLUGIN_MACHINES = {"checkpoint": "taking one checkpoint"}
PLAIN_SIGNALS = {
    "log": "the module calls `self.log`",
    "clip": "an optimizer's gradients are about to be clipped, so loss scaling has to unscale them",
    "restore_point": "a unit of work begins, which an interruption would repeat from here",
    "resumed": "a resumed run has arrived at its saved place",
    "capture": "`trainer.capture()` was called, and a plugin is to supply the point",
    "rewind": "`trainer.rewind()` was called, and a plugin is to check the point, or supply it",
    "interrupted": "an exception is about to leave the loops, and may still be turned into a rewind",
    "going_back": "the loops have been left for a rewind, and several ranks now agree on the point",
    "rewound": "a rewind has arrived at its point, and all state is back",
    "inexact": "a resumed run has found that its loader doesn't repeat itself",
    "load_error": "loading a batch has raised, and the fetch is about to fail",
    "output_error": "a logger or a periodic save has raised, and the run is about to fail",
    "leaving": "a loop is about to act on a request to stop or suspend, which several ranks must first agree on",
    "incident": "a healing plugin has met a fault, or has changed what it does about one",
    "reading": "logged values are about to be read off the device",
    "logged": "the loggers have been given a row, on the first rank",
    "vote": "the ranks meet, and this rank's ballot is being filled in",
    "voted": "the ranks have met, and all ballots are at hand",
    "checkpoint_loaded": "a checkpoint has been read: after `setup`, and before the weights are loaded",
    "checkpoint_due": "`ModelCheckpoint` is about to judge and save the present state, on all ranks",
    "checkpoint_search": '`ckpt_path` is `"best"`, `"last"` or `"auto"`, and candidate files are wanted',
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def link(event_type):
    return f"[`{event_type.__name__}`](#{event_type.__name__.lower()})"


def trainer_bus():
    return sw.Trainer(heal=True).bus


def diagram():
    """The moves of a pass. Those that only a resume makes are left out."""
    states = new_table()
    moves = [
        f"    {transition.source} --> {transition.dest}: {name}"
        for name in states.events
        if not name.startswith(("restore_", "resume_", "abandon"))
        for transition in states.get_transitions(name)
    ]
    return "\n".join(
        ["```mermaid", "stateDiagram-v2", "    direction LR", f"    [*] --> {states.initial}", *moves, "```"]
    )


def machines(words):
    rows = [[code([word.name]), word.one_pass, link(word.event_type)] for word in words]
    return table(["Machine", "One pass is", "Event"], rows)


def plugin_machines():
    bus, core = trainer_bus(), sw.Runtime().bus
    names = [name for name in bus.machines if name not in core.machines]
    return machines(
        specs.MachineSpec(name, "custom", bus.signal(f"{name}.ready").event_type, PLUGIN_MACHINES[name])
        for name in names
    )


def plain_signals():
    homes = {"Runtime": sw.Runtime().bus.namespace, "Trainer": sw.Trainer().bus.namespace}

    def home(name):
        return next((each for each, signals in homes.items() if name in signals), "Trainer(heal=True)")

    rows = [
        [code([name]), PLAIN_SIGNALS[name], link(signal.event_type), code([home(name)])]
        for name, signal in trainer_bus().namespace.items()
        if "." not in name
    ]
    return table(["Signal", "Sent when", "Event", "Exists in"], rows)


def orders():
    rows = [(each, f"`Order.{each.name}`") for each in sw.Order] + [(each, each.purpose) for each in Slot]
    return table(["Order", "Is"], [[f"{int(order):,}", meaning] for order, meaning in sorted(rows)])


def event(event_type):
    types = {}
    for base in reversed(event_type.__mro__):
        types.update(inspect.get_annotations(base))
    rows = [
        [
            code([name]),
            code([types[name].replace("|", r"\|")]),
            code(state or "its signal" for state in event_type.OPEN.get(name, ())),
        ]
        for name in event_type.FIELDS
    ]
    fields = table(["Field", "Type", "Can be assigned at"], rows)
    return f"### {event_type.__name__}\n\n{inspect.getdoc(event_type)}\n\n{fields}"


def events():
    used = dict.fromkeys(signal.event_type for signal in trainer_bus().namespace.values())
    return "\n\n".join(event(event_type) for event_type in used if event_type.FIELDS)


def packages():
    """`stepwell`, and each part of it that exports names."""
    parts = [import_module(f"stepwell.{each.name}") for each in pkgutil.iter_modules(sw.__path__)]
    parts.remove(import_module("stepwell.storage"))  # Its names are for the other parts, and not for users.
    return [sw, *(each for each in parts if hasattr(each, "__all__"))]


def ours(thing):
    return thing.__module__.startswith("stepwell")


def summary(thing):
    """The first line of its own docstring. What torch and Python supply differs between their versions."""
    line = (thing.__doc__ or "").strip().partition("\n")[0]
    if line.startswith(f"{getattr(thing, '__name__', '')}("):  # What a dataclass without one gets.
        return ""
    return re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", line).replace("|", r"\|")


def public_parameters(function, bound):
    """Without annotations, whose text also differs between versions."""
    given = list(inspect.signature(function).parameters.values())[bound:]
    return [each.replace(annotation=each.empty) for each in given if not each.name.startswith("_")]


def readable(text):
    return re.sub(r"<(\w+\.\w+): [^>]+>", r"\1", re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", text))


def parameters(function, bound):
    return readable(str(inspect.Signature(public_parameters(function, bound))))


def is_internal(kind, name):
    found = [vars(base).get(name) for base in kind.__mro__]
    return any(hasattr(getattr(each, "fget", getattr(each, "__func__", each)), "is_internal") for each in found)


def public_members(kind, listed):
    """The methods and properties, but for those of a base that has an entry of its own."""
    elsewhere = {each for base in kind.__mro__[1:] if base in listed for each in base.__mro__}
    found = {}
    for base in kind.__mro__:
        for name, member in vars(base).items() if ours(base) and base not in elsewhere else ():
            found.setdefault(name, member)
    for name, member in sorted(found.items()):
        function = getattr(member, "__func__", member)
        described = isinstance(member, property) or inspect.isfunction(function)
        if described and not name.startswith("_") and not is_internal(kind, name):
            yield name, function, not isinstance(member, staticmethod)


def members(kind, listed):
    hooks = {each.name for each in HOOKS}
    for name, member, bound in public_members(kind, listed):
        if name not in hooks:
            call = "" if isinstance(member, property) else parameters(member, bound)
            yield [code([name + call]), summary(member)]


def is_called_by_users(thing):
    function = thing.__init__ if isinstance(thing, type) else thing
    return inspect.isfunction(function) and ours(function) and not hasattr(function, "is_internal")


def entry(name, thing, listed):
    is_class = isinstance(thing, type)
    function = thing.__init__ if is_class else thing
    parts = [f"### {name}"]
    if is_called_by_users(thing):
        call = textwrap.fill(name + parameters(function, is_class), 116, subsequent_indent="    ")
        parts.append(f"```text\n{call}\n```")
    bases = [link(base) for base in thing.__mro__[1:] if base in listed] if is_class else []
    parts.append(" ".join([summary(thing), *(f"Extends {base}." for base in bases[:1])]).strip())
    if is_class and issubclass(thing, Enum):
        parts.append(f"Values: {code(thing.__members__)}.")
    rows = list(members(thing, listed)) if is_class else []
    if described := [row for row in rows if row[1]]:
        parts.append(table(["Member", "Meaning"], described))
    if others := [member for member, meaning in rows if not meaning]:
        parts.append(f"{'Also' if described else 'Members'}: {', '.join(others)}.")
    return "\n\n".join(filter(None, parts))


def api():
    exported = {
        package.__name__: {name: thing for name in package.__all__ if callable(thing := getattr(package, name))}
        for package in packages()
    }
    listed, seen, sections = {thing for names in exported.values() for thing in names.values()}, set(), []
    for package, names in exported.items():
        new = {name: thing for name, thing in names.items() if thing not in seen}
        if new:
            again = ", ".join(link(thing) for thing in names.values() if thing in seen)
            sections += [f"## {package}", *([f"Also exports {again}."] if again else [])]
            sections += [entry(name, thing, listed) for name, thing in new.items()]
        seen.update(new.values())
    return "\n\n".join(sections)


PARTS = {
    "api": api,
    "diagram": diagram,
    "phases": lambda: machines(specs.PHASES),
    "steps": lambda: machines(specs.STEPS),
    "plugin_machines": plugin_machines,
    "plain_signals": plain_signals,
    "events": events,
    "orders": orders,
}


def refreshed(text):
    """`text` with its generated parts as the code has them now."""
    return MARKED.sub(lambda match: f"{match[1]}{PARTS[match[2]]()}\n{match[3]}", text)


if __name__ == "__main__":
    runpy.run_path(str(DOCS / "overloads.py"), run_name="__main__")
    for page in sorted(DOCS.glob("*.md")):
        old = page.read_text(encoding="utf-8")
        if (new := refreshed(old)) != old:
            page.write_text(new, encoding="utf-8")
            print(f"Rewrote {page.name}")
