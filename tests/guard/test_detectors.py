import pytest
from hypothesis import given
from hypothesis import strategies as st

from lastword import LastwordError
from lastword.guard.catalog import Catalog
from lastword.guard.chunkers import Sentences
from tests.support.turns import CUTS, cut

WORDS = ["mango", "mango tree", "Straße", "café", "芒果", "c++", "fi"]
CATALOG = Catalog(
    {
        "words": {"kind": "words", "words": WORDS},
        "bounded": {"kind": "regex", "pattern": r"\bK-\d{4}\b|^x", "max_match": 6},
        "unbounded": {"kind": "regex", "pattern": r"x{3,}|y*"},
    }
)


def scan(name, pieces, *, cut=False):
    scanner, hits = CATALOG.detectors[name].scanner(), []
    for piece in pieces:
        before = scanner.settled
        found = scanner.push(piece)
        assert all(before <= hit.start for hit in found)
        hits += found
    return sorted((h.start, h.detection, h.text) for h in hits + scanner.close(cut=cut))


CASES = [
    (
        "words",
        "A MANGO, mangoes, a_mango Mango\ntree, mango trees",
        ["MANGO", "mango", "Mango\ntree", "mango"],
    ),
    (
        "words",
        "STRASSE cafe\u0301 cafe ｍａｎｇｏ man\u200bgo ﬁ ﬁn",
        ["STRASSE", "cafe\u0301", "ｍａｎｇｏ", "man\u200bgo", "ﬁ"],
    ),
    ("words", "  mango \r\n\u200b tree  ", ["mango \r\n\u200b tree"]),
    ("words", "我爱芒果和mango。 abc++ C++x", ["芒果", "mango", "C++"]),
    ("bounded", "x K-1234. K-12345 aK-1234 x", ["x", "K-1234"]),
    ("unbounded", "hello xx xxxx", ["xxxx"]),
]


@pytest.mark.parametrize(("name", "text", "expected"), CASES)
def test_what_is_flagged_does_not_depend_on_the_cutting(name, text, expected):
    whole = scan(name, [text])
    assert [hit for _, _, hit in whole] == expected
    assert all(text.startswith(hit, start) for start, _, hit in whole)
    for pieces in (*(cut(text, [at]) for at in range(len(text))), text):
        assert scan(name, pieces) == whole


FRAGMENTS = sorted(
    {part for _, text, found in CASES for part in (*text.split(" "), *found)}
    | {*" .-@1\n", "a" * 300}
)


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), CUTS, st.booleans())
def test_any_mixture_is_flagged_the_same_however_it_is_cut(text, points, was_cut):
    for name in ("words", "bounded", "unbounded"):
        assert (
            scan(name, cut(text, points), cut=was_cut)
            == scan(name, text, cut=was_cut)
            == scan(name, [text], cut=was_cut)
        )


@pytest.mark.parametrize(
    ("name", "text", "held"),
    [
        ("words", "I like a man", 3),
        ("words", "I like pears", 0),
    ],
)
def test_only_what_is_needed_is_held_back(name, text, held):
    scanner = CATALOG.detectors[name].scanner()
    scanner.push(text)
    assert len(text) - scanner.settled == held


def chunks(pieces, longest=40):
    chunker = Sentences(longest)
    found = [chunk for piece in pieces for chunk in chunker.push(piece)] + chunker.close()
    return [chunk.text for chunk in found]


def test_sentences():
    text = '\nDr. Lee paid 3.5. "Why?" Next\n\n- 你好。再见！」 ' + "long " * 9
    assert chunks([text])[:-2] == [
        "\nDr. Lee paid 3.5.",
        ' "Why?"',
        " Next",
        "\n\n- 你好。",
        "再见！」",
    ]


@given(st.text('aA .!"\n。」', max_size=90), CUTS)
def test_chunks_join_back_and_do_not_depend_on_the_cutting(text, points):
    whole = chunks([text], 16)
    assert "".join(whole) == text and all(0 < len(chunk) <= 16 for chunk in whole)
    assert chunks(cut(text, points), 16) == chunks(text, 16) == whole


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"kind": "pii", "threshold": 80}, "threshold"),
        ({"kind": "words", "words": ["mango", "\u200b"]}, "words"),
        ({"kind": "regex", "pattern": "^"}, "pattern"),
        ({"kind": "regex", "pattern": r"K-\p{Nd}{8}", "max_match": 4}, "max_match"),
        ({"kind": "regex", "pattern": "a", "max_match": 4, "chunker": "sentence"}, "chunker"),
        (
            {"kind": "regex", "pattern": "a{40}", "chunker": "sentence", "max_chunk": 32},
            "max_chunk",
        ),
    ],
)
def test_a_setting_that_would_weaken_a_detector_is_refused(table, named):
    with pytest.raises(LastwordError, match=named):
        Catalog({"own": table})
