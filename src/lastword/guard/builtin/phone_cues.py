"""How strongly the words before a number say that it is a phone number."""

import re
from enum import Enum, auto

from lastword.guard.builtin.context import text_before, vocabulary, words_before


class Cue(Enum):
    NONE = auto()
    HINT = auto()
    """The sentence is about calling, as in "you can reach Ada on"."""
    NAME = auto()
    """The number is called a phone number, as in "my mobile is" or `"phone_number":`."""


_NAMES = vocabulary(
    "phone phones telephone tel mobile mob cellphone phonenumber fax landline hotline helpline"
    " whatsapp msisdn telefon telefonnummer rufnummer téléphone tél teléfono telefono telefone"
    " telefoon móvil celular cellulare mobil телефон тел"
)
# Languages without spaces between words need a search in place of a list of words.
_UNSPACED_NAME = re.compile(r"(?:电话|電話|手机|手機|携帯|전화)[^0-9A-Za-z]{0,6}\Z")
# These name a phone number only as a label, as in "Office:" or "home number".
_PLACES = vocabulary("ph cell office desk home work contact direct")
_CALLING = vocabulary(
    "call calls called calling caller dial dialed dialled ring text texted sms message messages"
    " reach reached reachable contact contacted answer answering voicemail"
)
_LINKS = vocabulary("at on to from via is was")
_OWNERS = vocabulary("my your his her our their")
_NUMBER_WORDS = vocabulary("number numbers no nr num")
_FILLERS = (
    _LINKS
    | _OWNERS
    | _NUMBER_WORDS
    | vocabulary("me us him them the this s are or and back now new registered value ist est es")
)
_SENTENCE_WORDS = 7


def cue_for(match: re.Match[str]) -> Cue:
    """The nearest word that means anything decides, so one field's name does not mark the next."""
    words = words_before(match)
    end = len(words)
    while end and words[end - 1] in _FILLERS:
        end -= 1
    nearest = words[end - 1] if end else ""
    fillers = set(words[end:])
    says_number = bool(fillers & _NUMBER_WORDS)

    if nearest in _NAMES or _UNSPACED_NAME.search(text_before(match)):
        return Cue.NAME
    if nearest in _PLACES and (says_number or text_before(match).rstrip(' \n"').endswith(":")):
        return Cue.NAME
    is_someones_number = says_number and fillers & _OWNERS
    # In code, `call(`, `text=` and `"message": ` come before all sorts of numbers.
    reads_as_prose = fillers or text_before(match).lower().endswith(f"{nearest} ")
    if is_someones_number or (nearest in _CALLING and reads_as_prose):
        return Cue.HINT
    is_about_calling = any(w in _CALLING or w in _NAMES for w in words[-_SENTENCE_WORDS:])
    return Cue.HINT if is_about_calling and fillers & _LINKS else Cue.NONE
