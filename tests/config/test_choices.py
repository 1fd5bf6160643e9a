import json
import pickle
from enum import auto

import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightsmith as ws
from weightsmith.config.choices import style
from weightsmith.config.documents import write_documents
from weightsmith.config.spec import Spec

WRITTEN = {
    "as_written": "HTTPStatus_code2",
    "lower": "httpstatus_code2",
    "upper": "HTTPSTATUS_CODE2",
    "camel": "httpStatusCode2",
    "Pascal": "HttpStatusCode2",
    "kebab": "http-status-code2",
    "snake": "http_status_code2",
    "macro": "HTTP_STATUS_CODE2",
    "camel-snake": "http_Status_Code2",
    "Pascal-snake": "Http_Status_Code2",
    "COBOL": "HTTP-STATUS-CODE2",
    "HTTP header": "Http-Status-Code2",
    "alternating": "hTtPsTaTuS_cOdE2",
}


class Colour(ws.Choice, case="kebab"):
    DARK_RED = auto()
    BLUE = "navy"


@pytest.mark.parametrize(("case", "value"), WRITTEN.items())
def test_values_follow_the_case_style_and_are_found_in_any(case, value):
    class Header(ws.Choice, case=case):
        HTTPStatus_code2 = auto()
        other = auto()

    assert Header.HTTPStatus_code2.value == value
    assert {Header(text) for text in WRITTEN.values()} == {Header.HTTPStatus_code2}


@given(st.lists(st.from_regex(r"[a-z]{2,6}", fullmatch=True), min_size=1, max_size=4))
def test_styles_that_mark_words_convert_into_each_other(words):
    for case in list(WRITTEN)[3:-1]:
        assert style("snake")(style(case)("_".join(words))) == "_".join(words)


def test_a_member_prints_and_serialises_as_its_string():
    red = Colour.DARK_RED
    assert (str(red), f"{red:>9}", repr([red])) == ("dark-red", " dark-red", "['dark-red']")
    assert json.dumps({red: red}) == '{"dark-red": "dark-red"}'
    assert write_documents([{"colour": red}]) == "colour: dark-red\n"
    assert pickle.loads(pickle.dumps(red)) is red


def test_a_spec_takes_any_style():
    class Paint(Spec):
        colour: Colour

    assert Paint(colour="DarkRed").colour is Colour.DARK_RED
    assert Paint(colour="blue").model_dump_json() == '{"colour":"navy"}'


def test_refusals():
    with pytest.raises(TypeError, match="not a string"):
        ws.Choice("Number", {"ONE": 1})
    with pytest.raises(ws.InputError, match=r"no colour 'dark-rde'\. Did you mean 'dark-red'"):
        Colour("dark-rde")
    with pytest.raises(ws.InputError, match="Choose from: dark-red, navy"):
        Colour(1)
    with pytest.raises(ws.InputError, match="no case style"):
        style("shouting")
