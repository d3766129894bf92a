"""Hyperparameters as a table of `key,value` rows, whose values are spelled as in Python."""

from __future__ import annotations

import ast
import csv
import io
import math
import os
import re
import warnings
from pathlib import Path, PurePath
from typing import Any

from stepwell.loggers.cells import as_text, from_text
from stepwell.loggers.hparams import as_dict
from stepwell.storage import PathLike, read_text, write_text

_HEADER = ["key", "value"]
_WORDS = {"true": True, "false": False, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+(?:[eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[, \u00a0\u202f'’]\d{3})+(?:[.,]\d+)?|[-+]?[1-9]\d{0,2}(?:\.\d{3})+,\d+")


def save_hparams_to_tags_csv(path: PathLike, hparams: Any) -> None:
    """Writes a dict or a `Namespace`, so that `load_hparams_from_tags_csv` gives back the same types."""
    rows = [(as_text(str(key)), _cell(value)) for key, value in as_dict(hparams).items()]
    write_text(path, lambda file: csv.writer(file).writerows([_HEADER, *rows]))


def load_hparams_from_tags_csv(path: PathLike) -> dict[str, Any]:
    """Reads `key,value` rows, also after a spreadsheet has saved them its own way."""
    delimiter, rows = _table(read_text(path), os.fspath(path))
    found: dict[str, Any] = {}
    for line, cells in rows:
        where = f"{os.fspath(path)}, line {line}"
        key = from_text(cells[0])
        if len(cells) > 2 or not key:
            raise ValueError(f"{where}: {cells} isn't one key and one value. Quote a value that holds {delimiter!r}.")
        if key in found:
            raise ValueError(f"{where}: {key!r} is given twice. Keep one of its rows.")
        try:
            found[key] = _value(cells[1] if len(cells) > 1 else "", decimal_comma=delimiter != ",")
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
    return found


def _table(text: str, name: str) -> tuple[str, list[tuple[int, list[str]]]]:
    """The delimiter that makes the header appear, and the rows below it with their line numbers."""
    if not text.strip():
        return ",", []
    problem = "has no header row. Begin it with the line: key,value"
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
        rows: list[tuple[int, list[str]]] = []
        columns: list[int] | None = None
        named: list[int] = []
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                names = [cell.lower() for cell in cells]
                if all(each in names for each in _HEADER):
                    columns = [names.index(each) for each in _HEADER]
                    named = [at for at, each in enumerate(names) if each]  # Such as a column of notes.
                elif columns is not None and any(cells) and cells != ["```"]:
                    cells += [""] * (max(columns) + 1 - len(cells))
                    more = [cell for at, cell in enumerate(cells) if cell and at not in named]
                    rows.append((reader.line_num, [*(cells[at] for at in columns), *more]))
        except csv.Error as error:
            if columns is not None:
                problem = f"is broken at line {reader.line_num}: {error}. Close every quotation mark."
                columns = None
        if columns is not None:
            return delimiter, rows
    raise ValueError(f"{name} {problem}")


def _cell(value: Any) -> str:
    if isinstance(value, str) and value.isprintable() and as_text(value) == value == value.strip():
        try:
            if value.lower() not in _HEADER and _value(value, decimal_comma=True) == value:
                return value
        except ValueError:
            pass
    return _spelled(value)


def _spelled(value: Any) -> str:
    if isinstance(value, PurePath):
        return f"Path({str(value)!r})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_spelled(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        items = ", ".join(map(_spelled, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return repr(value)


def _value(cell: str, decimal_comma: bool) -> Any:
    if cell.lower() in _WORDS:
        return _WORDS[cell.lower()]
    number = cell.replace("\u2212", "-")
    if _GROUPED.fullmatch(number) or (_DECIMAL_COMMA.fullmatch(number) and not decimal_comma):
        raise ValueError(
            f"{cell!r} can be read in several ways. Write a number as 1234.5, a list as [1, 2], text in apostrophes."
        )
    if _DECIMAL_COMMA.fullmatch(number):
        return float(number.replace(",", "."))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The parser has opinions on text such as "1in".
            tree = ast.parse(number if number.lstrip("-")[:1].isdigit() else cell, mode="eval").body
        # Python would drop what follows a "#", and read "1,2" as a tuple.
        whole = ast.get_source_segment(cell, tree) in (cell, None) or number != cell
        if whole and not (isinstance(tree, ast.Tuple) and not cell.startswith("(")):
            return _literal(tree)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    return from_text(cell)


def _literal(node: Any) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="Path"), args=[ast.Constant(value=str(text))]):
            return Path(text)
        case ast.Name(id="nan" | "inf" as word):
            return _WORDS[word]
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return -math.inf
        case ast.List(elts=items):
            return list(map(_literal, items))
        case ast.Tuple(elts=items):
            return tuple(map(_literal, items))
        case ast.Dict(keys=keys, values=values):
            return dict(zip(map(_literal, keys), map(_literal, values), strict=True))
    return ast.literal_eval(node)
