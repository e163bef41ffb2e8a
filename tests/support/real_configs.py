"""The public configs beside the checkout."""

import json

from tests.support import real
from tests.support.tiny import write_config


def config_of(name):
    older = real("configs") / name / "config.json"
    return older if older.exists() else real("newer/configs") / name / "config.json"


def cut_short(name, folder, **changes):
    """Two layers: the first and the last, which are of both types where there are two. The second has any experts."""
    config = json.loads(config_of(name).read_text())
    text = config.get("text_config", config)
    text["n_layer" if "n_layer" in text else "num_hidden_layers"] = 2
    for key in ("layer_types", "no_rope_layers"):
        if key in text:
            text[key] = [text[key][0], text[key][-1]]
    text |= {"first_k_dense_replace": 1} | changes
    return write_config(folder, config)
