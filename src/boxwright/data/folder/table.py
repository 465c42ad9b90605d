"""Rows of named values, as people and spreadsheets save them."""

import csv
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright import limits
from boxwright.errors import InputError
from boxwright.files import read_lines

_COMMENT = re.compile(r"\s*#(?![A-Z/0]+[!?]|N/A)")  # but not a spreadsheet's error, such as #REF!


class Columns(NamedTuple):
    known: Mapping[str, str]  # each name that a header may use, and the column that it means
    usual: Sequence[str]  # without a header; none means that a header is needed
    required: Sequence[str]
    texts: Sequence[str]  # not numbers. With spaces between fields, the first may hold spaces too.
    optional: Sequence[str] = ()  # may be blank or NaN


class Table(NamedTuple):
    lines: list[int]
    numbers: dict[str, list[float]]
    texts: dict[str, list[str]]


def read_table(path: Path, columns: Columns, most: int = limits.LINES) -> Table:
    """Fields are parted by spaces, tabs, commas or semicolons. A comment line starts with #."""
    names, table, line = None, Table([], {}, {}), 0
    try:
        for line, text, commented in _lines(path, most):
            fields, spaced = _fields(text, len(columns.required))
            words = [columns.known.get(_key(field), "") for field in fields]
            is_header = words and sum(map(bool, words)) > len(words) / 2
            if is_header and not (table.lines or names) and (all(words) or not commented):
                names = _header(fields, words, columns)
                table.numbers.update({name: [] for name in names if name not in columns.texts})
                table.texts.update({name: [] for name in names if name in columns.texts})
            elif fields and not commented:
                if not (names or columns.usual):
                    raise ValueError(f"the first row must name the columns, from: {_all(columns)}")
                row = _aligned(fields, names, columns, spaced)
                table.lines.append(line)
                for name, field in row.items():
                    if name in columns.texts:
                        table.texts.setdefault(name, []).append(_text(name, field, columns))
                    else:
                        table.numbers.setdefault(name, []).append(_number(name, field, columns))
    except (ValueError, csv.Error) as error:
        raise (
            error if isinstance(error, InputError) else InputError(f"{path}, line {line}: {error}")
        ) from None
    return table


def _lines(path: Path, most: int) -> Iterator[tuple[int, str, bool]]:
    for line, text in read_lines(path, most):
        commented = bool(_COMMENT.match(text))
        yield line, text.lstrip("# ") if commented else text, commented


def _fields(text: str, least: int) -> tuple[list[str], bool]:
    """The fields, of which there should be `least` or more, and whether spaces part them."""
    bare = re.sub(r'"[^"]*"', "", text)
    counts = {mark: bare.count(mark) for mark in ";\t,"}
    if re.search(r",\d+\s+[-+]?\d", bare):  # a decimal comma, and the next number
        del counts[","]
    delimiter = next((mark for mark, count in counts.items() if count >= max(least // 2, 1)), " ")
    if delimiter == " " and '"' not in text:
        return text.split(), True
    text = " ".join(text.split()) if delimiter == " " else text
    fields = [
        f.strip() for f in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    ]
    while fields and not fields[-1]:
        fields.pop()
    return fields, False


def _key(field: str) -> str:
    return re.sub(r"[\s-]+", "_", field.casefold())


def _all(columns: Columns) -> str:
    return " ".join(dict.fromkeys(columns.known.values()))


def _header(fields: list[str], names: list[str], columns: Columns) -> list[str]:
    for field, name in zip(fields, names, strict=True):
        if not name:
            raise ValueError(f"no column is called {field!r}; they are: {_all(columns)}")
        if names.count(name) > 1:
            raise ValueError(f"the header names {name} twice")
    if missing := [name for name in columns.required if name not in names]:
        raise ValueError(f"the header lacks {', '.join(missing)}")
    return names


def _aligned(
    fields: list[str], header: Sequence[str] | None, columns: Columns, spaced: bool
) -> dict[str, str]:
    names = header or columns.usual
    surplus, place = len(fields) - len(names), names.index(columns.texts[0])
    words = fields[place : place + surplus + 1]
    if spaced and surplus > 0 and not (_is_number(words[0]) or _is_number(words[-1])):
        fields = [*fields[:place], " ".join(words), *fields[place + surplus + 1 :]]
    elif not spaced and set(names[len(fields) :]) <= set(columns.optional):
        fields = fields + [""] * -surplus
    if len(fields) != len(names):
        advice = ". Name further columns in a header row, and quote a name that holds a number"
        raise ValueError(
            f"expected the {len(names)} fields {' '.join(names)}, but found {len(fields)}"
            + advice * (surplus > 0)
        )
    return dict(zip(names, fields, strict=True))


def _is_number(field: str) -> bool:
    return bool(re.fullmatch(r"[-+]?[\d.,]+([eE][-+]?\d+)?", field))


def _text(name: str, field: str, columns: Columns) -> str:
    if not field and name not in columns.optional:
        raise ValueError(f"{name} is blank")
    return field if name == "id" else clean_name(field)


def clean_name(name: str) -> str:
    """One spelling for names that look the same."""
    return unicodedata.normalize("NFC", " ".join(name.replace("\0", " ").split()))


def _number(name: str, field: str, columns: Columns) -> float:
    try:
        value = float((field or "nan").replace(",", ".").replace("_", "?"))
    except ValueError:
        raise ValueError(f"{name} must be a number, not {field!r}") from None
    if not (abs(value) < 1e19 or (math.isnan(value) and name in columns.optional)):
        raise ValueError(f"{name} must be a finite number, not {field!r}")
    return value
