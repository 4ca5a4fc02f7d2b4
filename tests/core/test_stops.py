import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lastword import StopGate
from lastword.core.events import Cause, TokenLogprob
from lastword.core.fold import Fold
from lastword.core.markup import Markup
from lastword.core.request import Request
from lastword.core.token_turn import TokenTurn, Vocabulary
from tests.support.turns import CUTS, cut

LETTERS = "ab]é🌵\n"
STOPS = st.lists(st.text(LETTERS, max_size=4), max_size=4)


def oracle(text, stops):
    found = [(text.find(stop), index) for index, stop in enumerate(stops) if stop and stop in text]
    return (text[: min(found)[0]], stops[min(found)[1]]) if found else (text, None)


@settings(max_examples=2000)
@given(st.text(LETTERS, max_size=24), STOPS, CUTS, st.booleans())
def test_any_text_cut_any_way_gives_the_oracles_result(text, stops, points, include):
    gate = StopGate(stops, include_stop=include)
    shown = "".join(map(gate.push, cut(text, points))) + gate.flush()
    kept, matched = oracle(text, stops)
    assert (shown, gate.matched) == (kept + (matched if include and matched else ""), matched)


@given(st.text(LETTERS, max_size=16), STOPS)
def test_only_what_could_become_a_stop_is_held(text, stops):
    gate = StopGate(stops)
    held = text[len(gate.push(text)) :]
    assert gate.matched or not held or any(stop.startswith(held) for stop in stops)


@settings(max_examples=1000)
@given(
    st.lists(st.sampled_from([*map(str.encode, LETTERS), b"\xc3", b"\xff"]), max_size=16),
    STOPS,
    CUTS,
    st.integers(1, 14),
)
def test_any_bytes_in_any_tokens_ended_anywhere_give_the_oracles_result(data, stops, points, limit):
    pieces = [piece for piece in cut(b"".join(data), points) if piece]
    events, eos = [], len(pieces)
    request = Request().with_generation(
        stop=tuple(filter(None, stops)), max_tokens=limit, logprobs=0
    )
    turn = TokenTurn(0, request, Markup(), Vocabulary([*pieces, b""], {eos}), 99, events)
    for token, piece in enumerate([*pieces, b""]):
        if not turn.turn.ended:
            turn.push(token, TokenLogprob(piece, -1.0))
            turn.check_limit()
    fold = Fold(1)
    fold.add(events)
    result = fold.result()

    text, matched = oracle(b"".join(pieces[:limit]).decode(errors="replace"), stops)
    unstopped = Cause.END_OF_TURN if eos < limit else Cause.MAX_TOKENS
    assert (result.text, result.ending.matched) == (text, matched)
    assert result.ending.cause is (Cause.STOP_SEQUENCE if matched else unstopped)
    listed = [entry.token for entry in result.logprobs]
    assert listed == pieces[: len(listed)]
    assert b"".join(listed).decode(errors="replace").startswith(text)
    if listed and "\ufffd" not in text:
        assert len(b"".join(listed[:-1])) < len(text.encode())


@pytest.mark.parametrize(("text", "kept"), [("abcd", ""), ("abcx", "a"), ("abc", "a")])
def test_a_match_waits_for_a_rival_that_starts_earlier(text, kept):
    gate = StopGate(["bc", "abcd"])
    assert "".join(map(gate.push, text)) + gate.flush() == kept


def test_one_string_is_one_stop():
    gate = StopGate("END")
    assert (gate.push("the E"), gate.matched) == ("the ", None)
    assert (gate.push("ND."), gate.push("more"), gate.flush(), gate.matched) == ("", "", "", "END")
