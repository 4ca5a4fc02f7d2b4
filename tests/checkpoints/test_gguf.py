"""Small GGUF files, written here from random models."""

import json
import ntpath
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from lastword import Generator, ModelError
from lastword.checkpoints import gguf_config, gguf_tokenizer, open_checkpoint
from lastword.checkpoints import names as model_names
from lastword.checkpoints.derived import folder as cache_folder
from lastword.checkpoints.gguf_blocks import BLOCK_TYPES
from lastword.checkpoints.gguf_names import gguf_source
from lastword.engine.loader import load_tokenizer
from lastword.engine.tokenizer import Tokenizer
from tests.conftest import SMALL
from tests.support import tiny
from tests.support.blocks import random_blocks, values_of
from tests.support.hub import mock_hub
from tests.support.serving import HI

Type = gguf.GGMLQuantizationType
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "initializer_range": 0.05,
    "head_dim": 64,
}
PIECES = [
    "<unk>",
    "<s>",
    "</s>",
    *(f"<0x{byte:02X}>" for byte in range(256)),
    "▁",
    "H",
    "i",
    "▁H",
    "Hi",
    "▁Hi",
]
PIECES += [f"unused{n}" for n in range(301 - len(PIECES))]


pytestmark = pytest.mark.usefixtures("own_cache")


def stored(values, kind, rng):
    """The `gguf` package cannot make every type, so those are random blocks."""
    try:
        return gguf.quants.quantize(values, kind)
    except NotImplementedError:
        return random_blocks(kind, values.shape, rng, spread=0.05)


def write(folder, name="llama", kind=Type.Q8_0, split=0, config=None, **fields):
    """Writes a GGUF file, and changes the folder's own weights to the values that the file holds."""
    tiny.save_tiny(folder, "gemma3_text" if name == "gemma3" else name, **SHAPE | (config or {}))
    writer = gguf.GGUFWriter(
        folder / "m.gguf", fields.pop("architecture", name), split_max_tensors=split
    )
    settings = json.loads((folder / "config.json").read_text())
    writer.add_block_count(2)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(settings["rms_norm_eps"])
    writer.add_sliding_window(settings.get("sliding_window") or 0)
    writer.add_tokenizer_model(fields.get("tokenizer", "llama"))
    writer.add_tokenizer_pre("unheard-of")
    writer.add_token_list(PIECES)
    writer.add_token_scores([-float(index) for index in range(301)])
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * 6, *[5] * 36])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template("{{ bos_token }}{{ messages[0].content }}")
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[name], 2)
    tensors, rng = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    for key, values in tensors.items():
        theirs = names.get_name(key, (".weight", ".bias"))
        if values.ndim == 1:
            writer.add_tensor(theirs, values + 1 if name == "gemma3" else values)
            continue
        own = Type.Q6_K if kind is Type.Q4_K and "v_proj" in key else kind
        data = stored(values, own, rng)
        tensors[key] = gguf.quants.dequantize(data, own)
        if name == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(theirs, data, raw_dtype=own)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(max(folder.glob("*.gguf")))


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        *(("llama", kind, {}) for kind in (Type.Q8_0, Type.Q4_K, Type.TQ2_0, Type.F16)),
        ("llama", Type.Q8_0, {"split": 8}),
        ("qwen2", Type.Q4_K, {}),
        ("qwen3", Type.Q8_0, {}),
        ("phi3", Type.Q4_0, {}),
        ("gemma3", Type.Q8_0, {"config": {"query_pre_attn_scalar": 64, "sliding_window": 30}}),
    ],
)
def test_a_file_gives_the_logits_of_the_weights_that_it_holds(tmp_path, name, kind, options):
    source = write(tmp_path, name, kind, **options)
    expected = tiny.expected_logits(tmp_path, tiny.TOKENS)
    assert tiny.relative_error(expected, tiny.our_logits(source, tiny.TOKENS)) < 0.04
    on_torch = tiny.our_logits(source, tiny.TOKENS, runner="torch", device="cpu")
    assert tiny.relative_error(expected, on_torch) < 1e-4


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_groups_are_taken_without_a_second_rounding(kind):
    data = random_blocks(kind, (8, 512), np.random.default_rng(0))
    block_type = BLOCK_TYPES[kind]
    groups = block_type.groups(data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]), 8)
    assert np.array_equal(values_of(groups, block_type.coding), gguf.quants.dequantize(data, kind))


@pytest.mark.parametrize("kind", BLOCK_TYPES, ids=lambda kind: kind.name)
def test_weights_keep_their_size_and_a_tied_embedding_is_stored_once(tmp_path, kind):
    source = write(tmp_path, kind=kind, config={"tie_word_embeddings": True})
    expected = tiny.expected_logits(tmp_path, tiny.TOKENS[:40])
    assert tiny.relative_error(expected, tiny.our_logits(source, tiny.TOKENS[:40])) < 0.04
    packed = max(
        cache_folder().glob("weights-" + "?" * 20), key=lambda path: path.stat().st_mtime_ns
    )
    assert packed.stat().st_size < 1.07 * Path(source).stat().st_size


def test_a_sentencepiece_model_streams_bytes_and_only_real_spaces(tmp_path):
    source = write(tmp_path)
    tokenizer = load_tokenizer(open_checkpoint(source), 301)
    hi, cactus = PIECES.index("▁Hi"), [3 + byte for byte in "🌵".encode()]
    assert tokenizer.encode("Hi Hi🌵", add_special_tokens=True) == [1, hi, hi, *cactus]
    assert tokenizer.decode(tokenizer.encode_within("Hi 🌵")) == "Hi 🌵"
    with Generator(source) as generator:
        options = {"logit_bias": {hi: 100}, "max_tokens": 2}
        assert generator.generate(HI, **options).text == "Hi Hi"
        assert generator.generate("Hi", **options).text == " Hi Hi"
        assert generator.generate(HI, structured_outputs={"choice": ["é 🌵"]}).text == "é 🌵"


@pytest.mark.parametrize(
    ("source", "pre"),
    [
        (SMALL, "smollm"),
        ("ibm-granite/granite-4.0-350m", "dbrx"),
        ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe"),
    ],
)
def test_a_byte_level_tokenizer_gives_the_originals_ids(source, pre):
    checkpoint = open_checkpoint(source)
    original = load_tokenizer(checkpoint, checkpoint.config["vocab_size"])
    model = checkpoint.settings("tokenizer.json")["model"]
    spellings = {index: token for token, index in (model["vocab"] | original.added).items()}
    added = set(original.added.values())
    tokens = [spellings[index] for index in range(len(spellings))]
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    types = [3 if index in added else 1 for index in range(len(tokens))]
    files = gguf_tokenizer.translate(
        {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges, "token_type": types}
    )
    rebuilt = Tokenizer(tokenizers.Tokenizer.from_str(files["tokenizer.json"]), len(tokens), {})
    text = tiny.PASSAGE + "I'LL 12345 größe 你好🌵\r\n\n  x" + original.named["eos_token"]
    assert (rebuilt.encode(text), rebuilt.pieces) == (original.encode(text), original.pieces)


@pytest.mark.parametrize(
    ("fields", "keep", "message"),
    [
        ({"architecture": "mamba"}, None, "architecture 'mamba'"),
        ({"tokenizer": "gpt2"}, None, "pre-tokenizer 'unheard-of'"),
        ({"tokenizer": "bert"}, None, "tokenizer model 'bert'"),
        *(({}, keep, "truncated") for keep in (0, 3, 500, -100)),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, fields, keep, message):
    path = tmp_path / write(tmp_path, **fields)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ModelError, match=message):
        open_checkpoint(str(path))


def test_a_missing_part_is_named(tmp_path):
    source = write(tmp_path, split=8)
    min(tmp_path.glob("*.gguf")).unlink()
    with pytest.raises(ModelError, match=r"no file .*m-00001-of-00003\.gguf"):
        open_checkpoint(source)


def test_a_downloaded_file_is_found_by_its_repository_without_the_network(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(snapshot.name)
    write(snapshot)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (snapshot / "m.gguf").rename(snapshot / "m-Q8_0.gguf")
    for name in ("someone/model:m-Q8_0.gguf", "someone/model:q8_0", "hf.co/someone/model:Q8_0"):
        assert open_checkpoint(name).config["hidden_size"] == 256
    with pytest.raises(ModelError, match="HF_TOKEN"):
        open_checkpoint("someone/other:m.gguf")


FILES = [
    "Qwen3-4B-Q4_K_M.gguf",
    "Qwen3-4B-Q4_K.gguf",
    "Qwen3-4B-IQ4_XS.gguf",
    "Qwen3-4B-UD-Q4_K_XL.gguf",
    "qwen3-4b.f16.gguf",
    "mmproj-F16.gguf",
    *(f"BF16/Qwen3-4B-BF16-0000{part}-of-00002.gguf" for part in (1, 2)),
]


def test_a_quantization_names_one_file_and_anything_else_lists_the_choices(tmp_path):
    (tmp_path / "BF16").mkdir()
    for name in FILES:
        (tmp_path / name).touch()
    tags = ["Q4_K_M", "q4_k", "IQ4_XS", "Q4_K_XL", "F16", None, "bf16"]
    for tag, name in zip(tags, FILES, strict=False):
        assert not tag or gguf_source(str(tmp_path), tag) == str(tmp_path / name)
    for source in (f"{tmp_path}", f"{tmp_path}:Q4"):
        with pytest.raises(
            ModelError, match=r"It has: BF16, IQ4_XS, Q4_K, Q4_K_M, UD-Q4_K_XL, F16$"
        ):
            open_checkpoint(source)


LOAD_EACH = """
import sys, lastword
for source in sys.argv[1:]:
    try:
        with lastword.Generator(source, runner="cpu", threads=1) as generator:
            print(generator.generate("Hi", max_tokens=2, ignore_eos=True).usage.completion_tokens)
    except lastword.ModelError as error:
        print(error)
"""


def test_only_a_remote_file_that_can_run_is_downloaded(tmp_path):
    files = {}
    for label, fields in (("Q8_0", {}), ("Q4_0", {"architecture": "unheard-of"})):
        files[f"m-{label}.gguf"] = (tmp_path / write(tmp_path / label, **fields)).read_bytes()
    sources = ["some/model", "some/model:Q4_0", "some/model:other.gguf", "some/model:Q8_0"]
    with mock_hub("some/model", files) as (url, downloaded):
        settings = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        command = [sys.executable, "-c", LOAD_EACH, *sources]
        output = subprocess.check_output(command, env=os.environ | settings, text=True)
    choices, unknown, missing, tokens = output.splitlines()
    assert "It has: Q4_0, Q8_0" in choices and "architecture 'unheard-of'" in unknown
    assert ("no file other.gguf" in missing, tokens, downloaded) == (True, "2", ["m-Q8_0.gguf"])


def rebuilt(tokens, types, **fields):
    files = gguf_tokenizer.translate({"tokens": tokens, "token_type": types, **fields})
    inner = tokenizers.Tokenizer.from_str(files["tokenizer.json"])
    return Tokenizer(inner, len(tokens), {}), files["generation_config.json"]["eos_token_id"]


def test_phi3s_special_tokens_take_the_whitespace_after_them():
    tokens, types = ["<|user|>", "▁", "a", "▁a", "\n"], [3, 1, 1, 1, 1]
    for architecture, expected in (("phi3", [0, 3]), ("llama", [0, 1, 4, 2])):
        tokenizer, _ = rebuilt(
            tokens, types, model="llama", **{"general.architecture": architecture}
        )
        assert tokenizer.encode("<|user|>\na") == expected


def test_the_end_of_a_harmony_message_does_not_end_the_turn():
    assert rebuilt(["<|end|>", "<|user|>"], [3, 3], model="llama")[1] == [0]
    assert rebuilt(["<|end|>", "<|return|>", "<|call|>"], [3, 3, 3], model="llama")[1] == [1, 2]


def test_gemma4s_tokenizer_merges_characters_and_falls_back_to_bytes():
    tokens = ["▁", "a", "▁a", "<0xC3>", "<0xA9>", "<|tool_response>"]
    tokenizer, ends = rebuilt(tokens, [1, 1, 1, 6, 6, 4], model="gemma4", merges=["▁ a"])
    assert (tokenizer.encode("a aé"), ends) == ([1, 2, 3, 4], [5])


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("default", ["It", "'", "s", " ", "123", "4", " aBe", "\u0301", "!"]),
        ("falcon3", ["It", "'s", " ", "123", "4", " aBe", "\u0301!"]),
        ("pixtral", ["It", "'s", " ", *"1234", " a", "Be\u0301", "!"]),
        ("qwen35", ["It", "'s", " ", *"1234", " aBe\u0301", "!"]),
        ("deepseek-coder", ["It", "'", "s", " ", *"1234", " aBe", "\u0301", "!"]),
    ],
)
def test_a_pre_tokenizer_splits_words_in_its_own_way(pre, words):
    files = gguf_tokenizer.translate({"model": "gpt2", "pre": pre, "tokens": ["a"]})
    splitter, text = (
        tokenizers.Tokenizer.from_str(files["tokenizer.json"]).pre_tokenizer,
        "".join(words),
    )
    assert [text[start:end] for _, (start, end) in splitter.pre_tokenize_str(text)] == words


@pytest.mark.parametrize(("stored", "amplitude"), [(0.878, None), (1.25, 1.25)])
def test_a_yarn_multiplier_is_not_taken_for_the_amplitude(stored, amplitude):
    fields = {"rope.scaling.type": "yarn", "rope.scaling.yarn_attn_factor": stored}
    assert gguf_config._rope_scaling(fields).get("attention_factor") == amplitude


def test_on_windows_a_drive_is_not_taken_for_a_repository(monkeypatch):
    monkeypatch.setattr(model_names, "os", SimpleNamespace(path=ntpath))
    assert model_names.place_and_tag(r"C:\models\m.gguf") == (r"C:\models\m.gguf", "")
    assert model_names.place_and_tag(r"C:\models:Q4_K_M") == (r"C:\models", "Q4_K_M")
    assert model_names.place_and_tag("someone/model:Q4_K_M") == ("someone/model", "Q4_K_M")
