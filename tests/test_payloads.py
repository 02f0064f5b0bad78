import pytest

from djl_python.test_model import create_text_request
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, Payload, preferred
from rollserve.errors import InvalidRequestError

TEXTS = ["Café, au lait", 'He said "no";\nthen left', "007"]
PLAIN = 'id,inputs\n1,"Café, au lait"\n2,"He said ""no"";\nthen left"\n3,007\n'
SAVED = {
    "plain": PLAIN.encode(),
    "Excel's UTF-8": PLAIN.replace('"\n', '"\r\n').encode("utf-8-sig"),
    "Excel's plain": PLAIN.encode("cp1252"),
    "Excel's Unicode text": 'id\tinputs\r\n1\tCafé, au lait\r\n2\t"He said ""no"";\nthen left"\r\n3\t007'.encode(
        "utf-16"
    ),
    "semicolons": 'sep=;\nid;Inputs \n1;Café, au lait\n2;"He said ""no"";\nthen left"\n3;007'.encode(),
    "a title and empty rows": f"Reviews, 2024,\n,,\n{PLAIN},,\n\n".encode(),
    "empty columns": PLAIN.replace("inputs", "inputs,,").replace("007", "007,,").encode(),
    "one column, unquoted": 'inputs\nCafé, au lait\n"He said ""no"";\nthen left"\n007\n'.encode(),
    "a lone text column": 'Text\nCafé, au lait\n"He said ""no"";\nthen left"\n007\n'.encode(),
    "two files joined": PLAIN.replace("3,", "id,inputs\n3,").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_csv_as_spreadsheets_save_it(form):
    assert Payload(SAVED[form], "text/csv").csv_inputs() == TEXTS


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"good\nbad", "needs a header line"),
        (b"inputs\n", "no rows"),
        (b"id,inputs\n1,a\n2,b, c", "Line 3 of the CSV has 3 fields"),
        (b'id,inputs\n1,"a\n2,b', "Check its quotes"),
        (b'inputs\n"a\nb', "Check its quotes"),
    ],
)
def test_an_ambiguous_csv_is_refused(body, message):
    with pytest.raises(InvalidRequestError, match=message):
        Payload(body, "text/csv").csv_inputs()


def test_an_empty_text_keeps_its_place():
    assert Payload(b'inputs\na\n""\n\nb', "text/csv").csv_inputs() == ["a", "", "b"]


def test_json_lines_break_only_at_line_breaks():
    assert Payload('\ufeff"a\u2028b"\r\n\n{"c": 1}'.encode()).json_lines() == [(1, "a\u2028b"), (3, {"c": 1})]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_every_reader_of_text_follows_one_rule(encoding):
    data = "año €5".encode(encoding)
    assert Payload(data, "text/plain").text() == create_text_request(data).get_as_string() == "año €5"


def test_json_and_a_named_charset_take_no_fallback():
    with pytest.raises(InvalidRequestError, match="not valid utf-8"):
        Payload(b"a\xf1o", "text/plain; charset=utf-8").text()
    with pytest.raises(UnicodeDecodeError):
        create_text_request(b'"a\xf1o"').get_as_json()


def test_an_empty_text_is_no_failure(caplog):
    assert (Payload(b"", "text/plain").text(), caplog.text) == ("", "")


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("text/csv;q=0, application/json", JSON),
        ("text/csv;q=0", JSON),
        ("application/json; q=0.5, text/csv", CSV),
        ("text/csv, application/json", CSV),
        ("*/*, text/csv", CSV),
        ("text/csv;q=0.1, */*", JSON),
        ("application/json;q=0", JSON_LINES),
        ("text/html", JSON),
        (None, JSON),
    ],
)
def test_accept_is_read_with_its_qualities(accept, chosen):
    assert preferred(accept, (JSON, JSON_LINES, CSV), JSON) == chosen
