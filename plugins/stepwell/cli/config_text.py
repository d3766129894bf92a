"""The YAML of config files and of values on the command line: reading it with care, and writing it."""

from __future__ import annotations

import re
from typing import Any, cast

import yaml

from stepwell_runtime.errors import MisconfigurationException

_MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_MOST_LEVELS = 40

_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 1e-3 for text, 010 for eight, and 10:00:00:00 for a number in base 60.
_NUMBERS = {
    "int": re.compile(r"[-+]?(?:[0-9][0-9_]*|0x[0-9a-fA-F]+)$"),
    "float": re.compile(
        r"(?:[-+]?(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
    ),
}
#: What YAML's own errors don't name, in the line of the error or the one before it.
_CAUSES = (
    (rb"^ *\t", "Indent with spaces: YAML allows no tabs there."),
    (rb"[:\- ]\xc2?\xa0|^\xc2?\xa0", "There is a no-break space, as in text from a web page. Type a plain one."),
    (rb"^```", "Remove the lines of ``` around the config."),
    (rb"^ *\w+(:\w| *=)", "Write 'key: value', with a colon and a space."),
)
#: Values that other tools give a meaning, and that would be plain text here.
_LOOKALIKES = (
    (re.compile(r"\$\{"), "Links with ${...} aren't supported: use YAML's anchors"),
    (re.compile(r"^None$"), "YAML spells it null"),
)
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Base):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, resolvers in _Base.yaml_implicit_resolvers.items()
    }

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_duplicates(node)
        return super().construct_document(node)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, data: str) -> yaml.ScalarNode:
        quoted = any(pattern.search(data) for pattern, _ in _LOOKALIKES)
        return self.represent_scalar(_TAG + "str", data, style="'" if quoted else None)


for _name, _pattern in _NUMBERS.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(_TAG + _name, _pattern, list("-+.0123456789"))
_Loader.add_constructor(_TAG + "int", _Loader.construct_whole_number)
_Dumper.add_representer(str, _Dumper.represent_text)


def read_file(path: str) -> dict[Any, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise MisconfigurationException(f"The config {path} can't be read: {error.strerror}.") from None
    if len(data) > _MOST_BYTES:
        raise MisconfigurationException(f"{path} is over 1 MB, too large for a config. Give a YAML file of settings.")
    found = parse(data, path)
    _refuse_lookalikes(data, path)
    if not isinstance(found, dict | None):
        raise MisconfigurationException(f"{path} isn't a config: it must hold keys, such as 'model:' and 'trainer:'.")
    return found or {}


def parse(text: str | bytes, source: str) -> Any:
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = "" if mark is None else f", line {mark.line + 1}"
        raw = (text if isinstance(text, bytes) else text.encode(errors="replace")).replace(b"\0", b"")
        near = b"\n".join(raw.split(b"\n")[: mark.line + 1][-2:]) if mark else b""
        advice = next((f" {cure}" for pattern, cure in _CAUSES if re.search(pattern, near, re.MULTILINE)), "")
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise MisconfigurationException(f"{source}{where}: {problem}.{advice}") from None
    except yaml.reader.ReaderError as error:
        raise MisconfigurationException(
            f"{source} isn't readable text at byte {error.position}: {error.reason}. Save it as UTF-8."
        ) from None
    except (ValueError, KeyError, AttributeError) as error:  # PyYAML's, for a value that doesn't fit its tag.
        raise MisconfigurationException(f"{source} holds a value that can't be read: {error}.") from None


def dump(config: Any) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _check_size(text: str | bytes) -> None:
    """Counts values as if each alias were written out, since a few lines of aliases can stand for billions."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            sizes[event.anchor] = _MOST_VALUES + 1  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > _MOST_VALUES or len(opened) > _MOST_LEVELS:
            problem = f"a config may have {_MOST_VALUES:,} values, those of aliases included, in {_MOST_LEVELS} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(Any, event.start_mark))


def _refuse_lookalikes(data: bytes, path: str) -> None:
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            for pattern, cure in _LOOKALIKES:
                if pattern.search(event.value):
                    raise MisconfigurationException(
                        f"{path}, line {cast(Any, event.start_mark).line + 1}: {event.value} would be taken as text. "
                        f"{cure}. If text is meant, put it in quotes."
                    )


def _refuse_duplicates(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for each in node.value:
            _refuse_duplicates(each)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    problem = f"{key.value!r} was given already, in line {lines[key.value]}. Keep one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
            _refuse_duplicates(value)
