"""The YAML of configs, command lines and hyperparameter files: reading it with care, and writing it."""

from __future__ import annotations

import re
from typing import Any, cast

import yaml

from stepwell_runtime.api import MisconfigurationException

MOST_BYTES = 1 << 20
_MOST_VALUES = 100_000
_MOST_LEVELS = 40

TAG = "tag:yaml.org,2002:"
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
    (rb"^```", "Remove the lines of ``` around the settings."),
    (rb"^ *\w+(:\w| *=)", "Write 'key: value', with a colon and a space."),
)
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Loader(_Base):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [each for each in resolvers if each[0].removeprefix(TAG) in ("bool", "null", "merge")]
        for first, resolvers in _Base.yaml_implicit_resolvers.items()
    }

    def construct_whole_number(self, node: yaml.ScalarNode) -> int:
        return int(node.value.replace("_", ""), 16 if "x" in node.value else 10)

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_duplicates(node)
        return super().construct_document(node)


class Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _NUMBERS.items():
    for _kind in (Loader, Dumper):
        _kind.add_implicit_resolver(TAG + _name, _pattern, list("-+.0123456789"))
Loader.add_constructor(TAG + "int", Loader.construct_whole_number)


def parse(text: str | bytes, source: str, loader: type[Loader] = Loader) -> Any:
    """The one document in `text`. Errors name it as `source`."""
    try:
        _check_size(text)
        documents = [each for each in yaml.load_all(text, loader) if each is not None]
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
    except (
        ValueError,
        KeyError,
        AttributeError,
        TypeError,
    ) as error:  # PyYAML's, for a value that doesn't fit its tag.
        raise MisconfigurationException(f"{source} holds a value that can't be read: {error}.") from None
    if len(documents) > 1:
        raise MisconfigurationException(f"{source} holds {len(documents)} documents. Remove the '---' between them.")
    return documents[0] if documents else None


def dump(value: Any, dumper: type[Dumper]) -> str:
    return yaml.dump(value, Dumper=dumper, sort_keys=False, allow_unicode=True)


def _check_size(text: str | bytes) -> None:
    """Counts values as if each alias were written out, since a few lines of aliases can stand for billions."""
    #: The values and the levels that each anchor stands for.
    sizes: dict[str | None, tuple[int, int]] = {}
    #: Each open collection's anchor, the count before it, and the deepest level within it.
    opened: list[list[Any]] = []
    count = 0
    for event in yaml.parse(text, Loader):
        values, levels = sizes.get(event.anchor, (1, 0)) if isinstance(event, yaml.AliasEvent) else (1, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, count, 0])
            sizes[event.anchor] = _MOST_VALUES + 1, 0  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = opened.pop()
            levels = deepest - len(opened)
            sizes[anchor] = count - before, levels
        count = count + values
        level = len(opened) + levels
        if opened:
            opened[-1][2] = max(opened[-1][2], level)
        if count > _MOST_VALUES or level > _MOST_LEVELS:
            problem = f"a file may have {_MOST_VALUES:,} values, those of aliases included, in {_MOST_LEVELS} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=cast(Any, event.start_mark))


def _refuse_duplicates(node: yaml.Node) -> None:
    if isinstance(node, yaml.SequenceNode):
        for each in node.value:
            _refuse_duplicates(each)
    elif isinstance(node, yaml.MappingNode):
        lines: dict[tuple[str, str], int] = {}
        for key, value in node.value:
            if isinstance(key, yaml.ScalarNode):
                if (name := (key.tag, key.value)) in lines:
                    problem = f"{key.value!r} was given already, in line {lines[name]}. Keep one of them"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[name] = key.start_mark.line + 1
            _refuse_duplicates(value)
