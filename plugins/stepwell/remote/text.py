"""Keeping other people's text harmless in a terminal."""


def printable(text: object) -> str:
    """`text` with line breaks and escape codes spelled out, so that a name can't steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))
