"""What the name of a file or folder says about its part in a checkpoint."""

import re
from pathlib import Path

# The file or folder of the weights. Their names get no prefix, so they match in any format.
WEIGHTS = re.compile(
    r"(pytorch_|adapter_)?model(_state)?(\.(safetensors|bin|pdparams|pth?))?(\.index\.json)?", re.I
)
# A file with such a name that no reader recognises is damaged. Others are just not ours to read.
CHECKPOINT = re.compile(
    r".*\.((pth?|ckpt)(\.tar)?|pt2|safetensors|pdi?params|pdopt|pdtensor|pkl|distcp|metadata)"
    r"|.*(model|optim|sched|args|state|sampler|scaler).*\.bin",
    re.I,
)
PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.(?:safetensors|bin|pth?|pdparams|pdopt))", re.I)
# The name of one of a run's checkpoints. A bare number, as in `optimizer_0`, is more often a rank.
NUMBERED = re.compile(
    r"(step|epoch|iter|iteration|update)s?[-_=]?\d|^(tmp-)?(checkpoint|ckpt|save)[-_=]?\d|^\d+$"
    r"|\.ckpt$",
    re.I,
)
CHOSEN = re.compile(r"(?<![a-z])(best|final|last|checkpoint|ckpt)(?![a-z])", re.I)
# JSON that a load needs. Any other, such as a log of metrics, is a side file.
NEEDED_JSON = re.compile(r"(?<![a-z])(config|state|meta|args|model_index)(?![a-z])", re.I)
TOKENIZER = ("tokenizer.json", "vocab.json")  # too long to list value by value

MODEL = re.compile(
    r"(model|adapter|lora|weights).*\.(pth?|bin|safetensors|pdparams|ckpt)\b|^model(_state)?$", re.I
)
OPTIMIZER = re.compile(r"optim(izer|iser)?s?(?![a-z])|(?<![a-z])(pdopt|master)|[._]opt\.", re.I)
# What is kept about a model, as in `model_args.pt`.
OTHER_STATE = re.compile(
    r"(?<![a-z])(sched|scaler|random_state|sampler|dataloader|(rng|args|config|meta|info)(?![a-z]))",
    re.I,
)
# A file with one rank's part, or one layer's of a pipeline. LoRA has a rank of another kind.
RANK_FILE = re.compile(r"(?<![a-z])(?<!lora.)(rank|shard|sharding|[tpm]p)[-_]?\d|^layer_\d+-", re.I)
RANK_FOLDER = re.compile(r"((rank|shard|sharding|[tpmd]p|[tpmd]p_rank)[-_]?\d+[-_]?)+\d*", re.I)


def is_one_ranks(path: Path) -> bool:
    return bool(RANK_FILE.search(path.name) or RANK_FOLDER.fullmatch(path.absolute().parent.name))
