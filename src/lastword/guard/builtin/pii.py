"""The `pii` detector: its entities, and what text it has to look at."""

from collections.abc import Collection

from lastword.guard.builtin.cards import CARD
from lastword.guard.builtin.emails import EMAIL, LOCAL_CHARACTERS, LONGEST_LOCAL_PART
from lastword.guard.builtin.ibans import IBAN
from lastword.guard.builtin.ip_addresses import IPV4, IPV6
from lastword.guard.builtin.phones import PHONE
from lastword.guard.builtin.scanner import RuleSet

# Where two rules find exactly the same text, the earlier one names it.
_RULES = (EMAIL, IBAN, CARD, IPV4, IPV6, PHONE)


def pii_rules(entities: Collection[str] | None) -> RuleSet:
    return RuleSet(
        "pii",
        [rule for rule in _RULES if not entities or rule.label in entities],
        trigger="[0-9@]",
        # An IPv6 address may have colons before its first digit, and a phone number a bracket.
        word_characters=f":({LOCAL_CHARACTERS}",
        longest_word=LONGEST_LOCAL_PART,
        # The longest is an email address, with the path that may show it to be an SSH remote.
        longest_undecided=512,
    )
