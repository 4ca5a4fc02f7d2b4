"""Tiny random encoders, with a tokenizer and sentence-transformers' files."""

import json

import torch
import transformers

from tests.support.tiny import SHAPE

WORDS = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz.:"]


def save_encoder(folder, model_type, kind="Model", **config):
    """It has awkward sizes, and gains and biases that matter."""
    torch.manual_seed(0)
    shape = SHAPE | {"max_position_embeddings": 700, "num_hidden_layers": 3, "num_labels": 7}
    config = transformers.AutoConfig.for_model(model_type, **shape | config)
    model = getattr(transformers, f"Auto{kind}").from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter += torch.randn_like(parameter) * 0.2
            else:
                parameter.normal_(0, 0.1)
    model.save_pretrained(folder)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return model.eval()


def write_modules(folder, *modules, **files):
    """Each module is its kind and its config. `files` are more JSON files, by their stems."""
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        listed.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / listed[-1]["path"]).mkdir(exist_ok=True)
        (folder / listed[-1]["path"] / "config.json").write_text(json.dumps(config))
    for stem, value in {"modules": listed, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(value))
