import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loom.text import terms


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Routers", "router"),
        ("Cafés", "CAFE"),
        (unicodedata.normalize("NFD", "Nguyễn 한국어 がぎ"), "Nguyễn 한국어 がぎ"),
        ("Größe", "GROSSE"),
        ("İstanbul", "istanbul"),
        ("Łódź", "lodz"),
        ("أَحْمَد", "احمد"),
        ("العنوان", "عنواني"),
        ("שָׁלוֹם", "שלום"),
        ("новый адрес", "нового адреса"),
        ("ёлка", "елка"),
        ("Οδός", "οδος"),
        ("٨٨", "88"),
        ("ＰＸ－７００３", "px-7003"),
        ("deliv\u00adery", "delivery"),
        ("one\u200btwo\u00a0three", "one two three"),
    ],
)
def test_two_spellings_of_a_word_give_the_same_terms(one, other):
    assert terms(one) == terms(other) != []


@pytest.mark.parametrize(("one", "other"), [("कुल", "काल"), ("ปู", "ปี"), ("かき", "がき")])
def test_marks_that_make_another_word_are_kept(one, other):
    assert terms(one) != terms(other)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("PX-7003.", ["px-7003", "px", "7003"]),
        ("#W2378156", ["w2378156", "2378156"]),
        ("src/app/main.py", ["src/app/main.py", "src", "app", "main.py", "main", "py"]),
        ("__get_user__()", ["get_user", "get", "user"]),
        ("a/../__init__.py", ["a/../__init__.py", "a", "init__.py", "init", "py"]),
        ("HTTPServer", ["httpserver", "http", "server"]),
        ("a1b2c3d4e5", ["a1b2c3d4e5"]),
        ("ですかPX7", ["です", "すか", "px7", "px"]),
        ("北京", ["北京", "北", "京"]),
    ],
)
def test_an_identifier_gives_itself_and_its_parts(text, expected):
    assert terms(text) == expected


@pytest.mark.parametrize("escape", [repr, json.dumps])
def test_escaping_hides_no_term(escape):
    text = "first\nPX-7003\r\n\tget_user Größe 住所 C:\\temp\\notes.txt"
    assert set(terms(text)) - set(terms(escape(text))) <= {"emp", "ote", "otes.txt"}
    assert "notes.txt" in terms(text)


def test_a_long_row_of_marks_is_read_in_linear_time():
    assert terms("a" + "\u0301\u0323" * 100_000 + " end")[-1] == "end"


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text() | st.text(st.sampled_from("\\nu0d8aZ-_./:+ \u0301\u0640\ud800"), min_size=20))
def test_any_text_gives_terms_that_can_be_stored(text):
    for term in terms(text):
        assert term.encode() and "\n" not in term
