"""`conversion.py LLAMA_CPP FOLDER...` runs llama.cpp's converter on models that have no tokenizer."""

import json
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    llama_cpp, *folders = map(Path, sys.argv[1:])
    sys.path[0] = str(Path(__file__).parents[2])
    add_vocabulary = import_module("tests.support.vocabulary").add_vocabulary
    sys.path[:0] = map(str, (llama_cpp, llama_cpp / "gguf-py"))  # Each has its own `tests`.
    conversion, gguf = import_module("conversion"), import_module("gguf")
    for folder in folders:
        config = json.loads((folder / "config.json").read_text())
        if config["model_type"] == "granitemoehybrid":  # It knows only the released spellings.
            spellings = {"linear_attention": "mamba", "full_attention": "attention"}
            config["layer_types"] = [spellings[each] for each in config["layer_types"]]
            (folder / "config.json").write_text(json.dumps(config))
        vocabulary = {"model": {"vocab": {str(n): n for n in range(301)}}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
        kind = conversion.get_model_class(config["architectures"][0].replace("Unified", ""))
        kind.no_mtp = not config.get("mtp_num_hidden_layers")
        for each in (kind, getattr(kind, "Ministral3Model", kind)):
            each.set_vocab = lambda self: add_vocabulary(self.gguf_writer, 301)
        kind(folder, gguf.LlamaFileType.ALL_F32, folder / "m.gguf").write()
