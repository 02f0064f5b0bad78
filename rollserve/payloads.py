"""Request bodies as clients, editors and spreadsheets really write them."""

import csv
import io
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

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
_LINE_BREAK = re.compile(r"\r\n?|\n")
_INPUT_COLUMNS = ("inputs", "question", "context", "text", "text_pair")
_DELIMITERS = ",;\t|"

csv.field_size_limit(2**30)


@dataclass(frozen=True)
class Payload:
    body: bytes
    content_type: str | None = None

    @property
    def media_type(self) -> str:
        """Without parameters and synonyms. JSON is JSON even when curl or fetch labelled it as something else."""
        media_type = (self.content_type or "").partition(";")[0].strip().lower()
        media_type = _SYNONYMS.get(media_type, media_type)
        is_mislabelled = media_type in (TEXT, FORM) and self.body.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
        return JSON if is_mislabelled or media_type.endswith("+json") else media_type

    def unsupported(self, *others: str) -> UnsupportedMediaTypeError:
        supported = ", ".join((JSON, TEXT, JSON_LINES, CSV, *others))
        return UnsupportedMediaTypeError(
            f"Content-Type {self.media_type[:100]!r} is not supported. Send one of: {supported}."
        )

    def text(self, *, fallback: str | None = None) -> str:
        """`fallback` is the encoding to try if none was named and the body is not UTF-8."""
        named = _CHARSET.search(self.content_type or "")
        encoding = named[1] if named else json.detect_encoding(self.body)
        try:
            text = self.body.decode(encoding).removeprefix("\ufeff")
            if encoding != "utf-8":
                text.encode()  # some encodings can spell half a character
        except LookupError as error:
            raise UnsupportedMediaTypeError(f"The charset {encoding[:40]!r} is unknown. Send UTF-8.") from error
        except ValueError as error:
            if fallback and not named:
                return self.body.decode(fallback, errors="replace")
            raise InvalidRequestError(
                f"The body is not valid {encoding[:40]}. Send UTF-8, or name the charset in Content-Type."
            ) from error
        return text

    def json(self) -> Any:
        return _parse_json(self.text(), "The body")

    def json_lines(self) -> list[tuple[int, Any]]:
        """Each record, with its line number."""
        lines = [(number, line) for number, line in enumerate(_LINE_BREAK.split(self.text()), 1) if line.strip()]
        if not lines:
            raise InvalidRequestError("The body is empty. Send one JSON value on each line.")
        return [(number, _parse_json(line.removeprefix("\ufeff"), f"Line {number}")) for number, line in lines]

    def csv_inputs(self) -> list[Any]:
        """The `inputs` column; or, without one, each row as a dict by the header's names."""
        text = self.text(fallback="cp1252")  # what Excel's plain "CSV" is
        header, rows = _split_table(text)
        records = []
        for number, row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise InvalidRequestError(
                    f"Line {number} of the CSV has {len(row)} fields, and its header has {len(header)}. "
                    "Put double quotes around text that contains the delimiter."
                )
            record = {name: cell for name, cell in zip(header, row + [""] * len(header), strict=False) if name}
            if any(cell.strip() for cell in row) and _header(row) != header:  # joined files repeat their header
                records.append(record.get("inputs", record))
        if not records:
            raise InvalidRequestError("The CSV has a header and no rows.")
        return records


def preferred(accept: str | None, offers: Iterable[str], default: str) -> str:
    """The first of `offers` that an Accept header names."""
    named = (Payload(b"", item).media_type for item in (accept or "").split(",") if item.strip())
    return next((media_type for media_type in named if media_type in offers), default)


def to_json(value: Any, **options: Any) -> bytes:
    """With arrays, tensors, dates and images converted."""
    options.setdefault("separators", (",", ":"))
    text = json.dumps(value, default=_jsonable, ensure_ascii=False, allow_nan=False, **options)
    return text.encode(errors="backslashreplace")


def to_csv(rows: list[Any]) -> bytes:
    """Dicts become rows under a header, lists become plain rows, and anything nested in a cell becomes JSON."""

    def cell(value: Any) -> Any:
        return value if isinstance(value, str) else to_json(value).decode()

    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    if rows and all(isinstance(row, dict) for row in rows):
        names = list(dict.fromkeys(name for row in rows for name in row))
        rows = [names, *([row.get(name, "") for name in names] for row in rows)]
    writer.writerows(map(cell, row if isinstance(row, list | tuple) else [row]) for row in rows)
    return output.getvalue().encode()


def _jsonable(value: Any) -> Any:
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
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InvalidRequestError(f'{what} is not valid JSON: {problem}. Send, say, {{"inputs": "Hi"}}.') from error


def _header(row: list[str]) -> list[str]:
    names = [cell.strip() for cell in row]
    return [name.lower() if name.lower() in _INPUT_COLUMNS else name for name in names]


def _split_table(text: str) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The header is the first line that names an input column, and it shows the delimiter."""
    lines = io.StringIO(text.rstrip("\x1a"), newline="").readlines()
    try:
        for index, line in enumerate(lines[:100]):
            headers = {
                delimiter: _header(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
                for delimiter in _DELIMITERS
            }
            for delimiter, header in headers.items():
                if set(header) & set(_INPUT_COLUMNS):
                    body = lines[index + 1 :]
                    if len(header) == 1:  # no delimiter to see: a comma in a row is text
                        delimiter = "\0"
                    is_padded = f"{delimiter} " in line
                    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
                    return header, [(index + 1 + reader.line_num, row) for row in reader]
    except csv.Error as error:
        raise InvalidRequestError(f"The CSV cannot be read: {error}. Check its quotes.") from error
    raise InvalidRequestError(
        "The CSV needs a header line that names its columns: inputs; question and context; or text and text_pair."
    )
