"""Rewrites the parts of the docs that come from the code: `python docs/generate.py`.

Such a part stands between `<!-- generated: name -->` and `<!-- end -->`, where `name` is a key of `PARTS`.
"""

import inspect
import re
from pathlib import Path

import stepwell as sw
from stepwell_runtime import vocabulary
from stepwell_runtime.machine import TABLE

DOCS = Path(__file__).parent
MARKED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)

#: What the vocabulary doesn't describe. A machine or signal that is missing here is an error.
PLUGIN_MACHINES = {"checkpoint": "taking one checkpoint"}
PLAIN_SIGNALS = {
    "log": "the module calls `self.log`",
    "clip": "an optimizer's gradients are about to be clipped, so loss scaling has to unscale them",
    "restore_point": "a unit of work begins, which an interruption would repeat from here",
    "resumed": "a resumed run has arrived at its saved place",
    "inexact": "a resumed run has found that its loader doesn't repeat itself",
    "checkpoint_loaded": "a checkpoint has been read: after `setup`, and before the weights are loaded",
    "checkpoint_search": '`ckpt_path` is `"best"`, `"last"` or `"auto"`, and candidate files are wanted',
}


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def code(names):
    return ", ".join(f"`{name}`" for name in names)


def link(event_type):
    return f"[`{event_type.__name__}`](#{event_type.__name__.lower()})"


def trainer_bus():
    return sw.Trainer().bus


def diagram():
    moves = [
        f"    {transition.source} --> {transition.dest}: {name}"
        for name in TABLE.events
        for transition in TABLE.get_transitions(name)
    ]
    return "\n".join(
        ["```mermaid", "stateDiagram-v2", "    direction LR", f"    [*] --> {TABLE.initial}", *moves, "```"]
    )


def machines(words):
    rows = [[code([word.name]), word.one_pass, link(word.event_type)] for word in words]
    return table(["Machine", "One pass is", "Event"], rows)


def plugin_machines():
    bus, core = trainer_bus(), sw.Runtime().bus
    names = [name for name in bus.machines if name not in core.machines]
    return machines(
        vocabulary.Word(name, bus.signal(f"{name}.ready").event_type, PLUGIN_MACHINES[name]) for name in names
    )


def plain_signals():
    core = sw.Runtime().bus.namespace
    rows = [
        [code([name]), PLAIN_SIGNALS[name], link(signal.event_type), "`Runtime`" if name in core else "`Trainer`"]
        for name, signal in trainer_bus().namespace.items()
        if "." not in name
    ]
    return table(["Signal", "Sent when", "Event", "Exists in"], rows)


def event(event_type):
    types = {}
    for base in reversed(event_type.__mro__):
        types.update(inspect.get_annotations(base))
    rows = [
        [code([name]), code([types[name].replace("|", r"\|")]), code(event_type.OPEN.get(name, ()))]
        for name in event_type.FIELDS
    ]
    fields = table(["Field", "Type", "Can be assigned at"], rows)
    return f"### {event_type.__name__}\n\n{inspect.getdoc(event_type)}\n\n{fields}"


def events():
    used = dict.fromkeys(signal.event_type for signal in trainer_bus().namespace.values())
    return "\n\n".join(event(event_type) for event_type in used if event_type.FIELDS)


PARTS = {
    "diagram": diagram,
    "phases": lambda: machines(vocabulary.PHASES),
    "steps": lambda: machines(vocabulary.STEPS),
    "plugin_machines": plugin_machines,
    "plain_signals": plain_signals,
    "events": events,
}


def refreshed(text):
    """`text` with its generated parts as the code has them now."""
    return MARKED.sub(lambda match: f"{match[1]}{PARTS[match[2]]()}\n{match[3]}", text)


if __name__ == "__main__":
    for page in sorted(DOCS.glob("*.md")):
        old = page.read_text(encoding="utf-8")
        if (new := refreshed(old)) != old:
            page.write_text(new, encoding="utf-8")
            print(f"Rewrote {page.name}")
