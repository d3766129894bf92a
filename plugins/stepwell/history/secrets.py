"""Keeping what looks like a secret out of a record."""

from __future__ import annotations

import re
from collections.abc import Iterable

MASK = "***"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_ALWAYS = {"password", "passwd", "passphrase", "pwd", "secret", "secrets", "credential", "credentials", "apikey"}
_AT_THE_END = {"token", "auth", "authorization", "bearer", "cookie", "dsn", "webhook", "pass"}
_KINDS_OF_KEY = {"api", "access", "private", "account", "license", "ssh", "auth", "app", "wandb", "openai", "aws", "hf"}
_KINDS_OF_TEXT_TOKEN = {"pad", "eos", "bos", "unk", "mask", "sep", "cls", "start", "end", "stop", "per", "special"}
_KINDS_OF_PASS = {"forward", "backward", "single", "second", "low", "high", "band", "one", "two"}
_IN_TEXT = re.compile(
    r"""(?<=://)(?:[^/\s@:]{0,200}:[^/\s]{1,200}|[\w-]{20,200})(?=@)
    | \b(?:hf_|sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|ASIA|AIza|eyJ)(?=[\w.-]{0,200}[A-Z0-9])[\w.-]{16,}
    | (?<=Bearer\ )\S+
    | (?<=hooks.slack.com/)\S+""",
    re.VERBOSE,
)
_ASSIGNED = re.compile(
    r"""(?<![\w.-]) (?P<name>[\w.-]{1,80}) (?P<sign>["']?\s?[=:]\s?) (?P<quote>["'])?
    (?:(?:Bearer|Basic|[Tt]oken)\ )?
    (?=(?P<value>(?(quote)(?:(?!(?P=quote)).){1,4096}|[^\s&"',}]{1,4096})))""",
    re.VERBOSE,
)


def is_secret(name: str) -> bool:
    """Whether a setting's name suggests it. `hf_token` does, and `max_tokens` and `pad_token` don't."""
    *earlier, last = [each.lower() for each in _WORD.findall(name.rpartition(".")[2])] or [""]
    if last == "key":
        return not earlier or not {*_KINDS_OF_KEY, *_ALWAYS}.isdisjoint(earlier)
    if last in _AT_THE_END:
        return not earlier or earlier[-1] not in (_KINDS_OF_PASS if last == "pass" else _KINDS_OF_TEXT_TOKEN)
    return not _ALWAYS.isdisjoint([*earlier, last])


def _assigns_a_secret(found: re.Match[str]) -> bool:
    name = found["name"].lower()
    if (name, found["sign"]) == ("key", ": "):  # As in "Invalid key: 5".
        return len(found["value"]) >= 16
    return is_secret(found["name"]) or name.endswith(("signature", "sig"))


class Secrets:
    """Masks values, and remembers them, since an error's message or a path may repeat one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def hide(self, value: str) -> str:
        if len(value) >= 6:  # A shorter one would turn up in innocent text.
            self._seen.add(value)
        return MASK

    def in_text(self, text: str, code: bool = False) -> str:
        """In a line of `code`, only a literal can be a secret: `key = self.project(x)` has none."""
        kept: list[str] = []
        at = 0
        for found in _ASSIGNED.finditer(text):
            if found.start("value") >= at and _assigns_a_secret(found) and (found["quote"] or not code):
                kept += text[at : found.start("value")], self.hide(found["value"])
                at = found.end("value")
        text = _IN_TEXT.sub(lambda found: self.hide(found[0]), "".join(kept) + text[at:])
        for value in sorted(self._seen, key=len, reverse=True):
            text = text.replace(value, MASK)
        return text

    def in_command(self, command: Iterable[str]) -> list[str]:
        masked, previous = [], ""
        for argument in command:
            name, assigned, value = argument.partition("=")
            if previous.startswith("-") and "=" not in previous and is_secret(previous) and argument[:2] != "--":
                masked.append(self.hide(argument))
            elif assigned and is_secret(name) and re.fullmatch(r"[\w.+-]+", name):
                masked.append(f"{name}={self.hide(value)}")
            else:
                masked.append(argument)
            previous = argument
        return list(map(self.in_text, masked))
