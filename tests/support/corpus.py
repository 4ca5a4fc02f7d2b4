"""The real chat templates that trl ships."""

import importlib.metadata
from functools import cache
from pathlib import Path

from lastword.formats.conversation import Conversations
from lastword.formats.template import Template

CORPUS = Path(importlib.metadata.distribution("trl").locate_file("trl/chat_templates"))
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


@cache
def from_corpus(name, added=()):
    return Conversations(Template((CORPUS / f"{name}.jinja").read_text(), NAMED), added, ())


DERIVED = {
    "deepseek-v4": from_corpus("deepseekv4_1_flash", ("｜DSML｜",)).format,
    "olmo3": from_corpus("olmo3_instruct").format,
}
"""Formats that no record has, to be tested as the records are."""
