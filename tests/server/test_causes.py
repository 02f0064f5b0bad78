import json

import pytest

from rollserve.frontend.http.causes import cause_of

REQUEST = json.dumps({"inputs": "Zoë owes 41 euros in 東京"}).encode()


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ('{"code": 424, "message": "invoke handler failure", "error": "inputs is bad"}', "inputs is bad"),
        ('data: {"error": {"message": "No\\nroom"}}\n\ndata: [DONE]', "No\\nroom"),
        ('{"message": "Cannot read 41 euros or 東京"}', "Cannot read … … or …"),
        ("<html>euros</html>", "The reply has the cause."),
    ],
)
def test_a_cause_comes_from_any_dialect_and_has_no_words_of_the_request(reply, cause):
    assert cause_of(reply.encode(), REQUEST) == cause
