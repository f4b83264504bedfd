"""Makes the tiny checkpoint of a configuration, from which every run of that model starts."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import huggingface_hub.constants
import torch
import transformers
from safetensors.numpy import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

from sameloss.common.arrays import Tensors, generator
from sameloss.common.checkpoint import huggingface
from sameloss.common.models.tiny_config import LEFT_OUT, Config, tiny
from sameloss.common.spec.recipe import Model
from sameloss.common.state.places import distinct
from sameloss.suite.backend.trainer import Unsupported

MAX_PARAMETERS = 5_000_000


def stay_offline() -> None:
    """Keep Transformers from fetching kernels from the hub, as some families would."""
    huggingface_hub.constants.HF_HUB_OFFLINE = True


def configured(config: Config) -> Any:
    """Transformers' object for a configuration. It gets a copy, which it may change."""
    return transformers.CONFIG_MAPPING[config["model_type"]].from_dict(
        json.loads(json.dumps(config))
    )


def tiny_config(model: Model) -> Config:
    """Shrink the model's configuration, with Transformers' defaults for what that leaves out."""
    published, name = json.loads(model.config or ""), f"Transformers {transformers.__version__}"
    if model.family not in CAUSAL:
        raise Unsupported(f"{name} has no causal language model of the type {model.family}")
    try:
        whole = configured({k: v for k, v in published.items() if not LEFT_OUT.fullmatch(k)})
        if parts := [key for key in whole.sub_configs if getattr(whole, key, None)]:
            raise Unsupported(f"{model.family} has several parts ({', '.join(parts)}): give one")
        defaults = {
            field.name: value
            for field in dataclasses.fields(whole)
            if isinstance(value := getattr(whole, field.name), list) or field.default is not None
        }
        config = tiny(published, defaults, whole.attribute_map, model)
        with torch.device("meta"):
            shapes = from_config(config).state_dict()
    except Unsupported:
        raise
    except Exception as error:  # each family checks its settings, and raises what it likes
        reason = " ".join(str(error).split())
        raise Unsupported(f"{name} refuses this configuration: {reason}") from error
    if (count := sum(each.numel() for each in shapes.values())) > MAX_PARAMETERS:
        largest = max(shapes, key=lambda key: shapes[key].numel())
        raise Unsupported(
            f"sameloss does not know every size of {model.family}: {count:,} parameters are left, "
            f"such as {largest} {list(shapes[largest].shape)}, and the limit is {MAX_PARAMETERS:,}"
        )
    return config


def from_config(config: Config, **options: Any) -> Any:
    build = transformers.AutoModelForCausalLM.from_config
    return build(configured(config), trust_remote_code=False, **options)


def from_pretrained(folder: Path, **options: Any) -> Any:
    """Load a model with Transformers' own code alone. Its default is to use the hub's kernels."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, trust_remote_code=False, use_kernels=False, **options)


def write_template(config: Config, folder: Path) -> Tensors:
    """Have Transformers write the model, which gives the names and shapes that its files have."""
    torch.default_generator.manual_seed(0)
    from_config(config).save_pretrained(folder)
    # In the published spelling, which is what a user gives to both libraries.
    named = {"architectures": [CAUSAL[config["model_type"]]]} | config
    (folder / huggingface.CONFIG).write_text(json.dumps(named, indent=1) + "\n")
    template = huggingface.weights(folder)
    if tables := [name for name, values in template.items() if values.dtype.kind != "f"]:
        raise Unsupported(f"sameloss can draw only floats, and not the table {tables[0]}")
    return template


def write_weights(template: Tensors, width: int, seed: int, draw: int, folder: Path) -> Tensors:
    """Draw weights that all differ, and are large enough for every part of the model to matter."""
    random, drawn = generator(seed, f"weights {draw}"), {}
    for name, values in sorted(template.items()):
        noise = random.standard_normal(values.shape)
        # A vector stays near its own start, such as a norm's 1.
        drawn[name] = noise / math.sqrt(width) if values.ndim > 1 else values + noise / 10
    weights = distinct(drawn)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return weights
