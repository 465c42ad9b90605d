"""Rows of named values, as people and spreadsheets save them."""

import csv
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright import limits
from boxwright.errors import InputError
from boxwright.files import read_lines, uncommented
from boxwright.omissions import Reason, record

_INDEX_NAMES = "", "_", "index", "unnamed:_0"
_SAMPLED_ROWS = 32
_UNUSED = Reason(
    "unused-column",
    "files have a column that is not used",
    "If it should be, give it one of the usual names in a header row.",
)


class Columns(NamedTuple):
    known: Mapping[str, str]  # each name that a header may use, and the column that it means
    usual: Sequence[str]  # without a header; none means that a header is needed
    required: Sequence[str]
    texts: Sequence[str]  # not numbers. With spaces between fields, the first may hold spaces too.
    optional: Sequence[str] = ()  # may be blank or NaN
    confusable: Sequence[str] = ()  # which a comment must not list in another order


class Table(NamedTuple):
    lines: list[int]
    numbers: dict[str, list[float]]
    texts: dict[str, list[str]]


def read_table(
    path: Path, columns: Columns, most: int = limits.LINES, declared: Sequence[str] = ()
) -> Table:
    """A file's fields are parted by spaces, tabs, commas or semicolons, and # starts a comment.

    `declared` names the columns of a file that has no header.
    """
    table = Table([], {}, {})
    line = 0
    unused = set[str]()
    try:
        header = list(declared)
        rows = list[tuple[int, list[str]]]()
        doubted = 0
        lines = list(_lines(path, most))
        least = len(columns.required)
        separator = _file_separator([text for _, text, commented in lines if not commented], least)
        spaced = separator == " "
        for line, text, commented in lines:
            # A header is often typed by hand, above rows that a program wrote.
            words = [] if rows else _fields(text, _separator(text, least))
            fields = [] if commented else _fields(text, separator)
            if not rows and _is_header(words, commented, columns):
                header = words
                _names(header, columns)
            elif fields and (rows or not _numbers_its_columns(fields)):
                rows.append((line, fields))
            elif not rows and _lists_another_order(text, columns):
                doubted = line
        if doubted and not header:
            line = doubted
            raise ValueError(
                f"this comment has {', '.join(columns.confusable)} in another order. If it names "
                f"the columns, write a header row, with names from: {_all(columns)}"
            )
        names = _names(header, columns) if header else []
        unused |= {own for own, name in zip(header, names, strict=True) if not name}
        table.numbers.update({name: [] for name in names if name and name not in columns.texts})
        table.texts.update({name: [] for name in names if name in columns.texts})

        indexed = _is_indexed([fields for _, fields in rows], names or columns.usual, columns)
        for line, fields in rows:
            if not (names or columns.usual):
                raise ValueError(f"the first row must name the columns, from: {_all(columns)}")
            fields = fields[1:] if indexed else fields
            if not names and (kept := _without_further(fields, columns, spaced)) != fields:
                fields, unused = kept, unused | {f"column {len(columns.usual) + 1}"}
            table.lines.append(line)
            for name, field in _aligned(fields, names, columns, spaced).items():
                if name in columns.texts:
                    table.texts.setdefault(name, []).append(_text(name, field, columns))
                elif name:
                    table.numbers.setdefault(name, []).append(_number(name, field, columns))
    except (ValueError, csv.Error) as error:
        raise (
            error if isinstance(error, InputError) else InputError(f"{path}, line {line}: {error}")
        ) from None
    unused = {own for own in unused if _key(own) not in _INDEX_NAMES and own not in declared}
    record(_UNUSED, path, bool(unused), 1, unused)
    return table


def _lines(path: Path, most: int) -> Iterator[tuple[int, str, bool]]:
    """Each line's number, its text, and whether it is all a comment, which may be a header."""
    for line, text in read_lines(path, most):
        kept = uncommented(text)
        commented = kept != text and not kept.strip()
        if not (line == 1 and re.fullmatch(r"sep=.", text)):  # Excel's hint
            yield line, text.lstrip("# \t") if commented else kept, commented


def _is_header(fields: list[str], commented: bool, columns: Columns) -> bool:
    words = [columns.known.get(_key(field), "") for field in fields]
    if commented:
        return bool(words) and all(words) and set(columns.required) <= set(words)
    return sum(map(bool, words)) > len(words) / 2 or set(columns.required) <= set(words)


def _lists_another_order(text: str, columns: Columns) -> bool:
    words = [columns.known.get(word) for word in re.findall(r"\w+", text.casefold())]
    listed = [word for word in dict.fromkeys(words) if word in columns.confusable]
    return len(listed) == len(columns.confusable) and listed != list(columns.confusable)


def _numbers_its_columns(fields: list[str]) -> bool:
    """As pandas heads a table that has no names."""
    named = fields[1:] if fields[0] == "" else fields
    return len(named) > 6 and named == list(map(str, range(len(named))))


def _is_indexed(rows: list[list[str]], names: Sequence[str], columns: Columns) -> bool:
    """Whether a first column, which has no name, counts the rows."""
    if not (rows and names and all(len(row) > len(names) and row[0].isdecimal() for row in rows)):
        return False
    place = names.index(columns.texts[0])
    firsts = [int(row[0]) for row in rows]
    in_turn = firsts in (list(range(start, start + len(rows))) for start in (0, 1))
    only_whole = len(rows) > 2 and not any(row[1].lstrip("-").isdecimal() for row in rows)
    # A number must stand where the name would, and the name one further on.
    shifted = all(_is_number(row[place]) and not _is_number(row[place + 1]) for row in rows)
    return shifted and (in_turn or only_whole) and (len(rows) > 1 or not rows[0][1].isdecimal())


def _without_further(fields: list[str], columns: Columns, spaced: bool) -> list[str]:
    """Without columns past the usual ones. After a space, a whole number could end a name."""
    count = len(columns.usual)
    place = columns.usual.index(columns.texts[0])
    if len(fields) <= count or _is_number(fields[place]):
        return fields
    if not spaced:
        return fields[:count]
    end = next((k for k in range(place + 1, len(fields)) if _is_number(fields[k])), len(fields))
    is_value = end < len(fields) and not fields[end].isdecimal()
    return fields[:end] if is_value and place == count - 1 else fields


def _file_separator(texts: Sequence[str], least: int) -> str:
    """That of most rows. Tabs among spaces are spaces."""
    filled = [text for text in texts if text.strip()]
    rows = filled[1 : _SAMPLED_ROWS + 1] or filled  # the first may be a header
    votes = Counter(_separator(text, least) for text in rows)
    if " " in votes:
        votes[" "] += votes.pop("\t", 0)
    return votes.most_common(1)[0][0] if votes else " "


def _separator(text: str, least: int) -> str:
    """Of one line, which should have `least` fields or more."""
    bare = re.sub(r'"[^"]*"', "", text)
    counts = {mark: bare.count(mark) for mark in ";\t,"}
    if re.search(r",\d+\s+[-+]?\d", bare):  # a decimal comma, and the next number
        del counts[","]
    return next((mark for mark, count in counts.items() if count >= max(least // 2, 1)), " ")


def _fields(text: str, delimiter: str) -> list[str]:
    if delimiter == " " and '"' not in text:
        return text.split()
    text = " ".join(text.split()) if delimiter == " " else text
    fields = [
        f.strip() for f in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    ]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _key(field: str) -> str:
    return re.sub(r"[\s-]+", "_", re.sub(r"\s*[(\[](m|rad|m/s)[)\]]$", "", field.casefold()))


def _all(columns: Columns) -> str:
    return " ".join(dict.fromkeys(columns.known.values()))


def _names(header: list[str], columns: Columns) -> list[str]:
    """What each of its fields means, or "" for a column that is not used."""
    names = [columns.known.get(_key(field), "") for field in header]
    exact = set(map(_key, header))  # so that `name` yields to `class`
    names = [
        "" if name in exact and name != _key(field) else name
        for field, name in zip(header, names, strict=True)
    ]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f"the header names {name} twice")
    if missing := [name for name in columns.required if name not in names]:
        raise ValueError(f"the header lacks {', '.join(missing)}; names are: {_all(columns)}")
    return names


def _aligned(
    fields: list[str], header: Sequence[str] | None, columns: Columns, spaced: bool
) -> dict[str, str]:
    names = header or columns.usual
    surplus = len(fields) - len(names)
    place = names.index(columns.texts[0])
    words = fields[place : place + surplus + 1]
    if spaced and surplus > 0 and not (_is_number(words[0]) or _is_number(words[-1])):
        fields = [*fields[:place], " ".join(words), *fields[place + surplus + 1 :]]
    elif not spaced and set(names[len(fields) :]) <= {"", *columns.optional}:
        fields = fields + [""] * -surplus
    if len(fields) != len(names):
        advice = (
            ". Name further columns in a header row or as label_columns in dataset.toml, and "
            "quote a name that holds a number"
        )
        raise ValueError(
            f"expected the {len(names)} fields {' '.join(names)}, but found {len(fields)}"
            + (advice if surplus > 0 else "")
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
