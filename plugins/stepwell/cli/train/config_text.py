"""Config files: what they may hold beyond being sound YAML, and writing one."""

from __future__ import annotations

import re
from typing import Any, cast

import yaml

from stepwell.loggers import yaml_text
from stepwell_runtime.api import MisconfigurationException

#: Values that other tools give a meaning, and that would be plain text here.
_LOOKALIKES = (
    (re.compile(r"\$\{"), "Links with ${...} aren't supported: use YAML's anchors"),
    (re.compile(r"^None$"), "YAML spells it null"),
)


class _Dumper(yaml_text.Dumper):
    def represent_text(self, data: str) -> yaml.ScalarNode:
        quoted = any(pattern.search(data) for pattern, _ in _LOOKALIKES)
        return self.represent_scalar(yaml_text.TAG + "str", data, style="'" if quoted else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def read_file(path: str) -> dict[Any, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(yaml_text.MOST_BYTES + 1)
    except OSError as error:
        raise MisconfigurationException(f"The config {path} can't be read: {error.strerror}.") from None
    if len(data) > yaml_text.MOST_BYTES:
        raise MisconfigurationException(f"{path} is over 1 MB, too large for a config. Give a YAML file of settings.")
    found = yaml_text.parse(data, path)
    _refuse_lookalikes(data, path)
    if not isinstance(found, dict | None):
        raise MisconfigurationException(f"{path} isn't a config: it must hold keys, such as 'model:' and 'trainer:'.")
    return found or {}


def dump(config: Any) -> str:
    return yaml_text.dump(config, _Dumper)


def _refuse_lookalikes(data: bytes, path: str) -> None:
    for event in yaml.parse(data, yaml_text.Loader):
        if isinstance(event, yaml.ScalarEvent) and not event.style:
            for pattern, cure in _LOOKALIKES:
                if pattern.search(event.value):
                    raise MisconfigurationException(
                        f"{path}, line {cast(Any, event.start_mark).line + 1}: {event.value} would be taken as text. "
                        f"{cure}. If text is meant, put it in quotes."
                    )
