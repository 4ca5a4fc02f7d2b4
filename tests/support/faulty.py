"""A small Chat server that ends every reply right, except for the one fault that it is given.

It shares no code with lastword, so it also shows that the probes ask for nothing peculiar to it.
"""

import codecs
import itertools
import json
import re
from dataclasses import dataclass, field

from aiohttp import web

SENTENCE = "The quiet harbour keeps seven yellow boats, and every morning they sail north."
THOUGHT = "Well the river must be the Nile so we follow it north " * 4
ANSWER = '{"town": "Kristiansand", "country": "Norway"}'
ESCAPED_TOWN = r"\u0141\u00f3d\u017a"
OPENING = ["<call>", "name", "=", "get_weather", ";"]
CONTEXT = 4096
"""The context of a server with a fault that shortens prompts. Otherwise any prompt fits."""


def tokens(text):
    """Words, except that anything beyond ASCII takes a token for each two bytes."""
    pieces = [piece.encode() for piece in re.findall(r" ?\w+|.", text)]
    return [
        part
        for piece in pieces
        for part in ([piece] if piece.isascii() else (piece[:2], piece[2:]))
    ]


def message_lengths(body):
    return [len(tokens(message["content"])) for message in body["messages"]]


@dataclass
class Made:
    pieces: list = field(default_factory=list)
    kind: str = "content"
    finish: str = "stop"
    count: int = 0
    matched: str | None = None


class Faulty:
    def __init__(self, fault=None):
        self.fault = fault
        self.requests = []
        self._serial = itertools.count()

    def app(self):
        app = web.Application()
        app.router.add_post("/v1/chat/completions", self._answer)
        app.router.add_get("/v1/models", self._models)
        return app

    async def _models(self, _):
        return web.json_response({"data": [{"id": "faulty"}]})

    def _script(self, body):
        fault, prompt = self.fault, body["messages"][-1]["content"]
        schema = "response_format" in body and fault != "ignores schemas"
        if body.get("tools"):
            return "arguments", [*map(str.encode, OPENING), *tokens(ANSWER), b"</call>"]
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking")
        if thinks and not (schema and fault == "binds reasoning to the schema"):
            return "reasoning_content", tokens(THOUGHT)
        if prompt.startswith("Repeat this JSON"):
            return "content", tokens(self._copy(prompt[prompt.index("{") :], schema))
        if schema:
            return "content", tokens(ANSWER)
        text = "🦜 🦩 🪼" if "🦜" in prompt else SENTENCE
        if fault == "varies":
            text = f"Number {next(self._serial)} says {text}"
        if fault == "changes with the limit" and self._limit(body) < 12:
            text = f"So {text}"
        return "content", tokens(text)

    def _copy(self, text, constrained):
        corrupted = text.replace(ESCAPED_TOWN, r"\u0014\u0003d\u0017")
        match self.fault:
            case "escapes only control characters" if constrained:
                return corrupted
            case "allows no exponent under a bound" if constrained:
                return text.replace("3e-5", "3.0")
            case "has a model that copies badly":
                return corrupted.replace("3e-5", "3.0")
            case "has a model that a schema distracts" if constrained:
                return text.replace(ESCAPED_TOWN, "Lodz").replace("3e-5", "0.0003")
            case "has a model that respells values":
                return text.replace(ESCAPED_TOWN, "Łódź").replace("3e-5", "0.00003")
        return text

    def _limit(self, body):
        if "max_tokens" in body:
            return body["max_tokens"]
        if self.fault == "ignores max_completion_tokens":
            return CONTEXT
        return body["max_completion_tokens"]

    def _prompt_tokens(self, body):
        lengths = message_lengths(body)
        match self.fault:
            case "cuts a long prompt":
                return min(sum(lengths), CONTEXT)
            case "drops older messages":
                while len(lengths) > 1 and sum(lengths) > CONTEXT:
                    del lengths[0]
            case "counts every prompt alike":
                return 9
        return sum(lengths)

    def _generate(self, body, index):
        fault, limit, stream = self.fault, self._limit(body), body.get("stream")
        kind, script = self._script(body)
        limit += (fault == "overruns the limit") * 2
        cut = len(script) + (fault == "checks the limit before the end token") >= limit
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(token) for token in script[:limit]]
        if stream and fault == "decodes each token alone":
            pieces = [token.decode(errors="replace") for token in script[:limit]]
        elif not (stream and fault == "drops half a character in a stream"):
            pieces[-1] += decoder.decode(b"", final=True)
        made = Made(pieces, kind, "length" if cut else "stop", min(len(script) + 1, limit))
        stops = body.get("stop", [])
        applies = {
            "arguments": fault == "stops inside calls",
            "reasoning_content": fault == "stops inside reasoning",
            "content": "response_format" not in body or fault == "stops inside JSON",
        }
        if stops and applies[kind] and not (index and fault == "stops the first choice only"):
            self._stop(made, stops, stream)
        if kind == "arguments":
            self._call(made, stream)
        wrong = {
            "says stop at the limit": ("length", "stop", True),
            "says length at the end": ("stop", "length", True),
            "says length at a stop": ("stop", "length", made.matched),
            "says stop in a cut stream": ("length", "stop", stream),
            "says stop in cut reasoning": ("length", "stop", kind == "reasoning_content"),
            "says stop for cut JSON": ("length", "stop", "response_format" in body),
            "says stop after a call": ("tool_calls", "stop", True),
            "says tool_calls for a cut call": ("length", "tool_calls", made.kind == "arguments"),
            "checks the limit before stops": (
                "stop",
                "length",
                made.matched and made.count == limit,
            ),
        }
        true, said, when = wrong.get(fault, (None, None, None))
        made.finish = said if when and made.finish == true else made.finish
        made.count -= fault == "undercounts a cut reply" and made.finish == "length"
        made.count += fault == "counts a stream otherwise" and bool(stream)
        return made

    def _stop(self, made, stops, stream):
        fault, text = self.fault, "".join(made.pieces)
        edges = [0, *itertools.accumulate(map(len, made.pieces))]
        stops = {
            "ignores stops": [],
            "keeps four stops": stops[:4],
            "ignores stops beyond ASCII": [stop for stop in stops if stop.isascii()],
            "matches within one token": [s for s in stops if any(s in p for p in made.pieces)],
            "matches whole words": [s for s in stops if re.search(rf"\b{re.escape(s)}", text)],
        }.get(fault, stops)
        found = [(text.find(stop), stop) for stop in stops if stop in text]
        if not found:
            near = [stop.removesuffix("§§") for stop in stops if stop.removesuffix("§§") in text]
            lost = {
                "swallows a near miss": True,
                "loses held text at the end": made.finish == "stop" and text.endswith(tuple(near)),
                "loses held text at the limit": made.finish == "length",
            }
            if near and lost.get(fault):
                made.pieces = ["".join(text.rsplit(near[0], 1))]
            return
        start, made.matched = {
            "takes stops in list order": found[0],
            "takes the stop that ends first": min(found, key=lambda pair: pair[0] + len(pair[1])),
        }.get(fault, min(found))
        if fault != "counts past a stop":
            made.count = next(
                n for n, edge in enumerate(edges) if edge >= start + len(made.matched)
            )
        if stream and fault == "leaks the start of a stop":
            start = edges[made.count - 1]
        kept = text[:start].rstrip() if fault == "strips the space before a stop" else text[:start]
        made.pieces, made.finish = [kept], "stop"
        if fault == "names the wrong stop":
            made.matched = made.matched[:-1]

    def _call(self, made, stream):
        text, opening = "".join(made.pieces), "".join(OPENING)
        if not text.startswith(opening):
            made.kind, made.pieces = "content", [text] * (self.fault == "shows cut markup")
            return
        arguments = text.removeprefix(opening).removesuffix("</call>")
        if self.fault == "closes cut arguments" and made.finish == "length":
            arguments = '{"town": "Kristi"}'
        made.pieces = [arguments[:5], arguments[5:]]
        if stream and self.fault == "loses the first arguments in a stream":
            del made.pieces[0]
        made.finish = "tool_calls" if made.finish == "stop" else made.finish

    async def _answer(self, request):
        body = await request.json()
        self.requests.append((request.headers, body))
        choices = [self._generate(body, index) for index in range(body.get("n", 1))]
        count = sum(made.count for made in choices)
        prompt_tokens = self._prompt_tokens(body)
        total = count + prompt_tokens + (self.fault == "adds up wrongly")
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count, "total_tokens": total}
        if not body.get("stream"):
            listed = [
                {"index": i, "message": _delta(made.kind, "".join(made.pieces), True)} | _end(made)
                for i, made in enumerate(choices)
            ]
            return web.json_response({"choices": listed, "usage": usage})
        parts = [part for pair in enumerate(choices) for part in self._parts(*pair)]
        events = [*({"choices": [part]} for part in parts), {"choices": [], "usage": usage}]
        lines = [*map(json.dumps, events), *["[DONE]"] * (self.fault != "sends no [DONE]")]
        return web.Response(text="".join(f"data: {line}\n\n" for line in lines))

    def _parts(self, index, made):
        fault, pieces, kind = self.fault, made.pieces, made.kind
        if fault == "streams without the last piece":
            pieces = pieces[:-1]
        if fault == "streams reasoning as content":
            kind = kind.removeprefix("reasoning_")
        for place, piece in enumerate(pieces):
            yield {"index": index, "delta": _delta(kind, piece, not place)}
        finishes = {
            "sends no finish for one token": made.count > 1,
            "sends no finish without text": any(pieces),
            "finishes the first choice only": not index,
            "finishes twice": 2,
        }
        yield from [{"index": index, "delta": {}} | _end(made)] * finishes.get(fault, 1)


def _end(made):
    return {"finish_reason": made.finish, "stop_reason": made.matched}


def _delta(kind, text, first):
    if kind != "arguments":
        return {kind: text}
    function = {"arguments": text} | ({"name": "get_weather"} if first else {})
    return {"tool_calls": [{"index": 0, "function": function}]}
