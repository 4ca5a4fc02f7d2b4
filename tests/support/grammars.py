"""Asking a schema's grammar about texts, with no model."""

from functools import cache

from lastword.core.markup import Markup
from lastword.core.request import Constraint, Request
from lastword.core.token_turn import Vocabulary
from lastword.engine.grammar.compiler import Grammars
from tests.support.scripted import EOS, make_tokenizer


@cache
def _grammars():
    tokenizer = make_tokenizer(markers=())
    vocabulary = Vocabulary(tokenizer.pieces, {tokenizer.added[EOS]}, tokenizer.special)
    return Grammars(tokenizer, vocabulary, None)


class Grammar:
    """Strict by default, so that a fault cannot hide behind a looser grammar."""

    def __init__(self, schema, *, strict=True):
        request = Request().with_generation(constraint=Constraint("json", schema, strict))
        rules = _grammars().rules(request, Markup())
        self.unenforced, self._matcher = rules.unenforced, rules.answer

    def allows(self, text):
        matcher, tokens = self._matcher.deep_copy(), list(text.encode())
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def can_begin(self, text):
        tokens = list(text.encode())
        return self._matcher.deep_copy().validate_tokens(tokens) == len(tokens)

    def wander(self, rng, limit=3000):
        """A random text that the grammar allows, or None if it ran on. A dead end fails."""
        matcher, text = self._matcher.deep_copy(), bytearray()
        while len(text) < limit:
            allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
            assert not matcher.is_error(), (text, matcher.get_error())
            if matcher.is_accepting() and (not allowed or rng.random() < 0.3):
                return text.decode()
            closers = [byte for byte in allowed if byte in b'"]},']
            text.append(rng.choice(closers if closers and rng.random() < 0.5 else allowed))
            matcher.consume_token(text[-1])
        return None
