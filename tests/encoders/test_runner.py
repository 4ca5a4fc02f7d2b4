"""Encoders against transformers in float32, on tiny random weights."""

import numpy as np
import pytest
import torch

from lastword import ModelError
from lastword.checkpoints import open_checkpoint
from lastword.runners.encoding import Tokens, output_of
from lastword.runners.selection import choose_encoder
from lastword.settings import EngineSettings
from tests.support.encoders import save_encoder
from tests.support.tiny import relative_error

pytestmark = pytest.mark.usefixtures("own_cache")
MODERN = {"local_attention": 40, "classifier_pooling": "mean", "cls_token_id": 1, "sep_token_id": 2}
CASES = [
    ("bert", "Model", {}),
    ("bert", "ModelForSequenceClassification", {}),
    ("distilbert", "ModelForSequenceClassification", {"hidden_dim": 100}),
    ("xlm-roberta", "ModelForSequenceClassification", {"type_vocab_size": 1, "pad_token_id": 1}),
    ("roberta", "ModelForTokenClassification", {}),
    ("modernbert", "Model", MODERN),
    ("modernbert", "ModelForSequenceClassification", MODERN),
    ("modernbert", "ModelForTokenClassification", MODERN | {"norm_bias": True}),
    ("qwen3", "Model", {"num_key_value_heads": 2, "head_dim": 12}),
    ("mistral", "Model", {"num_key_value_heads": 2, "sliding_window": 40}),
]


def random_texts(*lengths):
    random = np.random.default_rng(0)
    return [Tokens(random.integers(5, 300, n), np.arange(n) * 2 // n) for n in lengths]


def started(source, **settings):
    checkpoint = open_checkpoint(source)
    prepared = choose_encoder(checkpoint, EngineSettings(**settings), output_of(checkpoint))
    return prepared.start(prepared.positions)


def expected_rows(model, text):
    types = {"token_type_ids": torch.tensor(text.types[None])}
    has_types = getattr(model.config, "type_vocab_size", 0) > 1
    with torch.no_grad():
        output = model(torch.tensor(text.ids[None]), **(types if has_types else {}))
    rows = output.logits if "logits" in output else output.last_hidden_state
    return rows.reshape(-1, rows.shape[-1])


@pytest.mark.parametrize(("model_type", "kind", "config"), CASES)
def test_rows_are_transformers_own_and_the_same_in_any_batch(tmp_path, model_type, kind, config):
    model = save_encoder(tmp_path, model_type, kind, **config)
    runner = started(str(tmp_path), runner="cpu", threads=1)
    together, (long,) = random_texts(1, 33, 300, 2, 97, 64), random_texts(690)
    alone = [runner.forward([text])[0].copy() for text in (*together, long)]
    for order in (slice(None), slice(None, None, -1)):
        batched = runner.forward(together[order])[order]
        assert all(map(np.array_equal, batched, alone))
    runner.close()
    expected = [expected_rows(model, text) for text in (*together, long)]
    assert relative_error(torch.cat(expected), torch.tensor(np.concatenate(alone))) < 0.05
    for theirs, ours in zip(expected, alone, strict=True):
        assert relative_error(theirs, torch.tensor(ours)) < 0.1


def test_the_number_of_threads_changes_nothing(tmp_path):
    save_encoder(tmp_path, "bert")
    rows = []
    for threads in (1, 3):
        runner = started(str(tmp_path), threads=threads)
        rows.append(np.concatenate(runner.forward(random_texts(200, 7, 150))))
        runner.close()
    assert np.array_equal(*rows)


@pytest.mark.parametrize(
    ("model_type", "config", "named"),
    [("mpnet", {}, "mpnet"), ("bert", {"hidden_act": "relu"}, "hidden_act")],
)
def test_what_the_cpu_runner_would_run_wrongly_goes_to_torch(tmp_path, model_type, config, named):
    model = save_encoder(tmp_path, model_type, max_position_embeddings=512, **config)
    with pytest.raises(ModelError, match=named):
        started(str(tmp_path), runner="cpu")
    runner, (text,) = started(str(tmp_path), threads=1), random_texts(510)
    assert (
        relative_error(expected_rows(model, text), torch.tensor(runner.forward([text])[0])) < 1e-4
    )
