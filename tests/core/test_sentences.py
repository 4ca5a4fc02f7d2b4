from lastword.core.events import Cause, EmptyBecause, Ending, Violation
from lastword.core.sentences import SENTENCES, in_sentences


def test_every_cause_and_key_of_an_ending_has_a_sentence():
    said_with_others = {"cause", "matched", "empty_because", "reasoning_closed"}
    keys = set(Ending.__struct_fields__) - said_with_others
    assert SENTENCES.keys() == {*Cause, *EmptyBecause, *keys}


def test_an_ending_is_told_with_its_details_and_their_values_stay_text():
    ending = Ending(
        Cause.STOP_SEQUENCE, "{}\n", violations=(Violation("/age", "minimum"),), resumed=True
    )
    assert in_sentences(ending) == (
        'The reply was cut where the stop sequence "{}\\n" begins.'
        " The reply breaks its schema: minimum at /age."
        " A replica died in mid-reply, and another went on with it."
    )
