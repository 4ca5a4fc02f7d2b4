"""`embed` and `rerank`: sentence-transformers' files, real models, and sharing the batcher."""

import asyncio
import subprocess
import sys
import threading

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import save_file

from lastword import Generator, ModelError, RequestError
from lastword.encoders.batcher import Batcher, Text
from lastword.encoders.labeller import Labeller, tagged_words
from lastword.runners.encoding import STEP_ROWS, Tokens
from tests.conftest import EMBEDDER, RERANKER
from tests.support.encoders import save_encoder, write_modules
from tests.support.tiny import PASSAGE

SENTENCES = [line for line in PASSAGE.replace("\n", " ").split(". ") if line][:10]
TEXTS = [*SENTENCES, PASSAGE[:900], "Kraków, 北京 🙂", "def f(x):\r\n\treturn x", "hi", ""]
NER = "dslim/bert-base-NER"
LARGE = pytest.mark.large


def cosines(ours, theirs):
    return torch.cosine_similarity(torch.tensor(ours), theirs, dim=-1).numpy()


def last_states(source, text):
    tokens = transformers.AutoTokenizer.from_pretrained(source)(text, return_tensors="pt")
    with torch.no_grad():
        return transformers.AutoModel.from_pretrained(source)(**tokens).last_hidden_state[0]


@pytest.mark.parametrize(
    ("source", "pooling"),
    [
        (EMBEDDER, "mean"),
        pytest.param("intfloat/e5-small-v2", "mean", marks=LARGE),
        pytest.param("ibm-granite/granite-embedding-small-english-r2", "cls", marks=LARGE),
    ],
)
def test_a_real_model_gives_transformers_vectors_whatever_the_batch(source, pooling):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        states = [model(**tokenizer(t, return_tensors="pt")).last_hidden_state[0] for t in TEXTS]
    theirs = torch.stack([each.mean(0) if pooling == "mean" else each[0] for each in states])
    with Generator(source, threads=1) as generator:
        together = generator.embed(TEXTS)
        alone = np.concatenate([generator.embed(text).vectors for text in TEXTS])
    assert np.array_equal(together.vectors, alone)
    assert cosines(alone, theirs).mean() > 0.999 and cosines(alone, theirs).min() > 0.998
    assert together.usage.prompt_tokens == sum(map(len, states))


def test_a_real_reranker_gives_transformers_order():
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    query = "How many people live in Berlin?"
    documents = [
        "Berlin is well known for its museums.",
        "Pears ripen in autumn.",
        "Berlin had a population of 3,520,031 registered inhabitants.",
        "Paris has about two million inhabitants.",
        "Around a third of Berlin's area is forest, parks and lakes.",
    ]
    with torch.no_grad():
        pairs = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
        theirs = model(**pairs).logits[:, 0].sigmoid()
    with Generator(RERANKER, threads=1) as generator:
        ours = asyncio.run(generator.arerank(query, documents)).results
    assert [each.index for each in ours] == theirs.argsort(descending=True).tolist()
    assert [e.score for e in ours] == pytest.approx(sorted(theirs.tolist())[::-1], rel=0.15)


def test_neither_an_embedder_nor_a_detector_imports_torch():
    code = f"""
import sys, lastword
sys.modules["torch"] = sys.modules["transformers"] = None
detectors = {{"own": {{"kind": "model", "source": "{RERANKER}", "threshold": 0}}}}
with lastword.Generator("{EMBEDDER}", detectors=detectors, threads=1) as generator:
    result = generator.embed(["Hi"], detectors={{"input": {{"own": {{"action": "report"}}}}}})
print(result.vectors.shape, len(result.input_detections[0]))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(1, 384) 1\n"


@pytest.mark.usefixtures("own_cache")
class TestSentenceTransformersFiles:
    @pytest.fixture
    def folder(self, tmp_path):
        save_encoder(tmp_path, "bert")
        return tmp_path

    def embed(self, folder, text, **options):
        with Generator(folder, threads=1) as generator:
            return generator.embed(text, **options).vectors[0]

    @pytest.mark.parametrize(
        ("config", "pool"),
        [
            ({"pooling_mode_cls_token": True}, lambda s: s[0]),
            ({"pooling_mode_lasttoken": True}, lambda s: s[-1]),
            ({"pooling_mode": ["max", "mean"]}, lambda s: torch.cat([s.amax(0), s.mean(0)])),
            ({"pooling_mode": "weightedmean"}, lambda s: torch.arange(1.0, 8) @ s / 28),
            ({"pooling_mode": "mean", "include_prompt": False}, lambda s: s[3:].mean(0)),
        ],
    )
    def test_pooling_and_prompts(self, folder, config, pool):
        prompts = {"prompts": {"query": "q: ", "document": ""}}
        write_modules(folder, ("Pooling", config), config_sentence_transformers=prompts)
        ours, theirs = (
            self.embed(folder, "a b c", input_type="query"),
            last_states(folder, "q: a b c"),
        )
        assert ours == pytest.approx(pool(theirs).numpy(), abs=0.08)

    def test_token_ids_get_no_prompt_so_none_of_them_is_left_out(self, folder):
        pooling = ("Pooling", {"pooling_mode": "mean", "include_prompt": False})
        prompts = {"prompts": {"query": "q: "}, "default_prompt_name": "query"}
        write_modules(folder, pooling, config_sentence_transformers=prompts)
        ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("a b c").ids
        theirs = last_states(folder, "a b c").mean(0).numpy()
        assert self.embed(folder, [ids]) == pytest.approx(theirs, abs=0.08)

    def test_dense_normalize_dimensions_and_length(self, folder):
        modules = (
            ("Pooling", {"pooling_mode": "cls"}),
            ("Dense", {"bias": False}),
            ("Normalize", {}),
        )
        write_modules(folder, *modules, sentence_bert_config={"max_seq_length": 5})
        weights = np.random.default_rng(0).normal(0, 0.1, (20, 72)).astype(np.float32)
        save_file({"linear.weight": weights}, folder / "2_Dense/model.safetensors")
        theirs = np.tanh(weights @ last_states(folder, "a b c")[0].numpy())[:8]
        ours = self.embed(folder, "a b c d e", dimensions=8, truncate=True)
        assert ours == pytest.approx(theirs / np.linalg.norm(theirs), abs=0.03)

    def test_a_module_that_cannot_be_run_is_refused_by_name(self, folder):
        write_modules(folder, ("Pooling", {"pooling_mode": "cls"}), ("LSTM", {}))
        with pytest.raises(ModelError, match="LSTM"):
            Generator(folder)


@LARGE
def test_a_real_token_classifier_finds_an_entity_wherever_windows_meet():
    """Windows of 510 tokens start every 383, and hand over in the middle of their overlap."""
    sentence, rain = "My friend Angela Merkel lives in New York City. ", "It rained all day. "
    texts = [rain * count + sentence + rain * 30 for count in (88, 101)]
    for text, labels in zip(texts, asyncio.run(Labeller(NER).label(texts)), strict=True):
        found = [(each.name, text[each.start : each.end]) for each in labels if each.name != "O"]
        assert found == [("PER", "Angela Merkel"), ("LOC", "New York City")]


@pytest.mark.parametrize(
    ("text", "expected"),
    [("met Ada.", "Ada"), ('met "Ada",', "Ada"), ("met Ada's", "Ada's"), ("met 是Ada", "是Ada")],
)
def test_a_name_is_found_though_its_word_has_surer_tokens_outside_it(text, expected):
    pieces = ["<unk>", "▁met", "▁", "Ada", "是", *".,'s\""]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(each, -1) for each in pieces], 0))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    encoding = tokenizer.encode(text)
    scores = np.array([[0.01, 0.99] if each == "Ada" else [1, 0] for each in encoding.tokens])
    words = tagged_words(text, encoding, scores, ["O", "B-PER"])
    assert [text[word.start : word.end] for _, word in words if word.name == "PER"] == [expected]


class Recording:
    """A runner that gives each text's ids back, and fails on a negative one."""

    def __init__(self):
        self.steps, self.may_run = [], threading.Event()

    def forward(self, texts):
        self.may_run.wait()
        self.steps.append([int(text.ids[0]) for text in texts])
        assert min(self.steps[-1]) >= 0
        return [text.ids for text in texts]

    def close(self):
        pass


def run_together(*jobs, cancel=None):
    """Each job is a caller, and the id that its texts are made of; then their count and length."""
    runner = Recording()
    batcher = Batcher(runner)

    async def run():
        tasks = [
            asyncio.ensure_future(
                batcher.run(caller, [Text(Tokens(np.full(size, id_), None), len)] * n)
            )
            for caller, id_, n, size in jobs
        ]
        await asyncio.sleep(0)
        if cancel is not None:
            tasks[cancel].cancel()
            await asyncio.sleep(0)
        runner.may_run.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    results = asyncio.run(run())
    batcher.close()
    return results, runner.steps


def test_requests_share_steps_and_a_small_one_never_waits_for_large_ones():
    hogs = [("hog", 1, 20, STEP_ROWS // 4)] * 10
    results, steps = run_together(*hogs, ("other", 2, 1, 9))
    assert results == [[STEP_ROWS // 4] * 20] * 10 + [[9]]
    assert any({1, 2} <= set(step) for step in steps[:2]) and max(map(len, steps)) == 4


def test_a_failing_or_cancelled_request_harms_no_other():
    jobs = ("a", 1, 500, STEP_ROWS), ("a", -1, 2, 3), ("a", 2, 2, 3)
    (cancelled, failed, served), steps = run_together(*jobs, cancel=0)
    assert isinstance(cancelled, asyncio.CancelledError) and isinstance(failed, RequestError)
    assert served == [3, 3] and steps.count([1]) <= 1
