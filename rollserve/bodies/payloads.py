"""Parses request bodies as clients, editors and spreadsheets write them."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from rollserve import limits
from rollserve.charsets import to_text
from rollserve.errors import InvalidRequestError, UnsupportedMediaTypeError

JSON = "application/json"
JSON_LINES = "application/jsonlines"
CSV = "text/csv"
TEXT = "text/plain"
FORM = "application/x-www-form-urlencoded"

_SYNONYMS = {
    **dict.fromkeys(("application/jsonl", "application/x-jsonlines", "application/x-ndjson"), JSON_LINES),
    **dict.fromkeys(("application/csv", "text/tab-separated-values"), CSV),
    **dict.fromkeys(("application/x-text", "text/json"), TEXT),
    "application/x-image": "image/x-image",
    "": JSON,
}
_CHARSET = re.compile(r";\s*charset\s*=\s*\"?([^\s;\"]+)", re.IGNORECASE)
_QUALITY = re.compile(r";\s*q\s*=\s*(\d*\.?\d+)", re.IGNORECASE)
_LINE_BREAK = re.compile(r"\r\n?|\n")
_INPUT_COLUMNS = ("inputs", "question", "context", "text", "text_pair")
_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 100
_UNNAMED_QUALITY = 1e-6  # below any that a header can give, but above a refusal
_BRACKETS_AS_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_NEITHER_BRACKET_NOR_QUOTE = bytes(byte for byte in range(256) if byte not in b'[{]}"')
_UNQUOTED = re.compile(rb'(?:"[^"]*+"?)*+([^"]*)')

csv.field_size_limit(2**30)


@dataclass(frozen=True)
class Payload:
    body: bytes
    content_type: str | None = None

    @property
    def media_type(self) -> str:
        """The canonical type, without parameters. JSON that curl or fetch mislabelled counts as JSON."""
        media_type = (self.content_type or "").partition(";")[0].strip().lower()
        media_type = _SYNONYMS.get(media_type, media_type)
        is_mislabelled = media_type in (TEXT, FORM) and self.body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        return JSON if is_mislabelled or media_type.endswith("+json") else media_type

    def unsupported(self, *others: str) -> UnsupportedMediaTypeError:
        supported = ", ".join((JSON, TEXT, JSON_LINES, CSV, *others))
        return UnsupportedMediaTypeError(
            f"Content-Type {self.media_type[:100]!r} is not supported. Send one of: {supported}."
        )

    @property
    def charset(self) -> str | None:
        return named[1] if (named := _CHARSET.search(self.content_type or "")) else None

    def text(self, *, strict: bool = False) -> str:
        """Without `strict`, a body that names no charset and is not Unicode is read as Windows-1252."""
        try:
            return to_text(self.body, self.charset, strict=strict or bool(self.charset))
        except LookupError as error:
            raise UnsupportedMediaTypeError(f"The charset {self.charset!r:.40} is unknown. Send UTF-8.") from error
        except ValueError as error:
            problem = f"The body is not valid {self.charset or 'utf-8':.40}."
            raise InvalidRequestError(f"{problem} Send UTF-8, or name the charset in Content-Type.") from error

    def json(self) -> Any:
        return _parse_json(self.text(strict=True), "The body")

    def json_lines(self) -> list[tuple[int, Any]]:
        """Each record, with its line number."""
        text = self.text(strict=True)
        _check_num_lines(text)
        lines = [(number, line) for number, line in enumerate(_LINE_BREAK.split(text), 1) if line.strip()]
        check_num_inputs(len(lines))
        if not lines:
            raise InvalidRequestError("The body is empty. Send one JSON value on each line.")
        check_json_size(text, "The body", max_depth=None)
        return [(number, _parse_json(line.removeprefix("\ufeff"), f"Line {number}")) for number, line in lines]

    def records(self) -> Sequence[tuple[int | None, Any]]:
        """The values of a JSON or JSON Lines body, each with its line number. A lone JSON value has none.

        Batch transform joins a file's lines into one body, whose label may be plain JSON.
        """
        if self.media_type == JSON_LINES:
            return self.json_lines()
        try:
            return [(None, self.json())]
        except InvalidRequestError:
            first, *rest = _LINE_BREAK.split(self.text(strict=True).strip(), maxsplit=1)
            if not (rest and _is_json(first)):
                raise
        return self.json_lines()

    def csv_inputs(self) -> list[Any]:
        """Returns the `inputs` column or a lone `text` column. Without either, each row is a dict."""
        text = self.text()
        _check_num_lines(text)
        _check_num_cells(max(map(text.count, _DELIMITERS)))
        header, rows = _split_table(text)
        columns = {name: index for index, name in enumerate(header) if name}
        if "inputs" in columns or columns.keys() == {"text"}:
            columns = {"inputs": columns.get("inputs", columns.get("text", 0))}
        records: list[Any] = []
        for number, row in rows:
            is_empty_text = row == [""] and len(header) == 1  # a line of "" is not blank
            # Blank lines are skipped, and so is a header that concatenated files repeat.
            if not ("".join(row).strip() or is_empty_text) or _header(row) == header:
                continue
            if "".join(row[len(header) :]).strip():
                raise InvalidRequestError(
                    f"Line {number} of the CSV has {len(row)} fields, and its header has {len(header)}. "
                    "Put double quotes around text that contains the delimiter."
                )
            record = {name: row[index] if index < len(row) else "" for name, index in columns.items()}
            records.append(record.get("inputs", record))
            check_num_inputs(len(records))
            _check_num_cells(len(records) * len(columns))  # Short rows are padded.
        if not records:
            raise InvalidRequestError("The CSV has a header and no rows.")
        return records


def check_num_inputs(count: int) -> None:
    if count > limits.MAX_INPUTS:
        raise InvalidRequestError(f"The request has more inputs than the limit of {limits.MAX_INPUTS}. Split it.")


def check_json_size(text: str, what: str, *, max_depth: int | None = limits.MAX_JSON_DEPTH) -> None:
    """Counts brackets, which takes less time than parsing and builds no objects. The text need not be valid."""
    if text.count("[") + text.count("{") <= (max_depth or limits.MAX_JSON_CONTAINERS):
        return
    unescaped = text.encode("ascii", "ignore").replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_BRACKETS_AS_STEPS, _NEITHER_BRACKET_NOR_QUOTE).replace(b'""', b"")
    steps = bytearray()
    for match in _UNQUOTED.finditer(marks):
        steps += match[1]
    # Valid JSON has two steps for each container, and the parser stops at the first that is not valid.
    depths = itertools.accumulate(memoryview(steps)[: 2 * limits.MAX_JSON_CONTAINERS].cast("b"))
    if max_depth and max_depth + 1 in depths:
        raise InvalidRequestError(f"{what} is nested too deeply: the limit is {max_depth} levels of JSON.")
    if steps.count(1) > limits.MAX_JSON_CONTAINERS:
        raise InvalidRequestError(
            f"{what} has more arrays and objects than the limit of {limits.MAX_JSON_CONTAINERS}. "
            "Split the request, or send numbers as application/x-npy."
        )


def preferred(accept: str | None, offers: Sequence[str], default: str) -> str:
    """The offer that an Accept header names with the highest quality, and the first of equals.

    A wildcard stands for `default`, which also serves if the header names no offer and does not refuse it.
    """
    qualities: dict[str, float] = {}
    for item in filter(str.strip, (accept or "").split(",")):
        quality = _QUALITY.search(item)
        qualities.setdefault(Payload(b"", item).media_type, float(quality[1]) if quality else 1.0)
    ranked = {name: quality for name, quality in qualities.items() if name in offers}
    ranked.setdefault(default, qualities.get("*/*", _UNNAMED_QUALITY))
    ranked |= {name: _UNNAMED_QUALITY for name in offers if name not in ranked}
    return max(ranked, key=ranked.__getitem__)


def to_json(value: Any, **options: Any) -> bytes:
    """Also converts arrays, tensors, dates and images."""
    options.setdefault("separators", (",", ":"))
    text = json.dumps(value, default=_jsonable, ensure_ascii=False, allow_nan=False, **options)
    return text.encode(errors="backslashreplace")


def to_csv(rows: list[Any], line_end: str = "\n") -> bytes:
    """Dicts become rows under a header, lists become plain rows, and anything nested in a cell becomes JSON."""

    def cell(value: Any) -> Any:
        return value if isinstance(value, str) else to_json(value).decode()

    output = io.StringIO()
    writer = csv.writer(output, lineterminator=line_end)
    if rows and all(isinstance(row, dict) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        rows = [names, *([row.get(name, "") for name in names] for row in rows)]
    writer.writerows(map(cell, row if isinstance(row, list | tuple) else [row]) for row in rows)
    return output.getvalue().encode()


def _jsonable(value: Any) -> Any:
    if isinstance(value, msgspec.Raw):
        return msgspec.json.decode(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return str(value)
    if hasattr(value, "getpixel"):
        value.save(image := io.BytesIO(), "PNG")
        return msgspec.to_builtins(image.getvalue())  # base64
    if hasattr(value, "keys"):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _parse_json(text: str, what: str) -> Any:
    check_json_size(text, what)
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InvalidRequestError(f'{what} is not valid JSON: {error}. Send, say, {{"inputs": "Hi"}}.') from error


def _is_json(text: str) -> bool:
    try:
        _parse_json(text, "The line")
    except InvalidRequestError:
        return False
    return True


def _check_num_lines(text: str) -> None:
    if text.count("\n") + text.count("\r") - text.count("\r\n") > limits.MAX_LINES:
        raise InvalidRequestError(f"The body has more lines than the limit of {limits.MAX_LINES}. Split it.")


def _check_num_cells(count: int) -> None:
    if count > limits.MAX_CSV_CELLS:
        raise InvalidRequestError(f"The CSV has more cells than the limit of {limits.MAX_CSV_CELLS}. Split it.")


def _header(row: list[str]) -> list[str]:
    names = [cell.strip() for cell in row]
    return [name.lower() if name.lower() in _INPUT_COLUMNS else name for name in names]


def _split_table(text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """The header is the first line that names an input column, and it shows the delimiter."""
    lines = io.StringIO(text.rstrip("\x1a"), newline="")
    for number, line in enumerate(itertools.islice(lines, _MAX_LINES_ABOVE_HEADER), 1):
        for delimiter in _DELIMITERS:
            _, names = next(_rows([line], 0, delimiter=delimiter, skipinitialspace=True), (0, []))
            if set(header := _header(names)) & set(_INPUT_COLUMNS):
                if len(header) == 1:  # With one column, a comma in a row is text.
                    delimiter = "\0"
                is_padded = f"{delimiter} " in line
                return header, _rows(lines, number, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    raise InvalidRequestError(
        "The CSV needs a header line that names its columns: inputs; question and context; or text and text_pair."
    )


def _rows(lines: Iterable[str], num_lines_before: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, **dialect)
    try:
        for row in reader:
            yield num_lines_before + reader.line_num, row
    except csv.Error as error:
        raise InvalidRequestError(f"The CSV cannot be read: {error}. Check its quotes.") from error
