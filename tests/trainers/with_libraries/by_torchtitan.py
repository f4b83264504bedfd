"""torchtitan's own Trainer on its debug Llama, under torchrun. Arguments: the folder, and maybe a
mistake. The Trainer takes a GPU for granted, so the first half answers for the CPU."""

import json
import os
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torchtitan.tools import utils

folder, mistakes = Path(sys.argv[1]), sys.argv[2:]
answers = {
    "current_device": 0,
    "device_count": 1,
    "get_device_name": "cpu",
    "get_device_properties": SimpleNamespace(total_memory=2**33),
    "memory_stats": Counter(),
}
utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
utils.device_module = MagicMock(**{f"{name}.return_value": x for name, x in answers.items()})
sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # needs Triton
torch.distributed.init_process_group("gloo")


def write_assets(assets):
    assets.mkdir(exist_ok=True)
    words = ["<s>", "</s>", *(f"w{number}" for number in range(200))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(assets / "tokenizer.json"))
    (assets / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    texts = (" ".join(words[2 + (n * k * 7 + k) % 200] for k in range(25)) for n in range(90))
    (assets / "texts").mkdir(exist_ok=True)
    (assets / "texts/data.json").write_text("\n".join(json.dumps({"text": t}) for t in texts))


def train():
    from torchtitan.distributed import utils as distributed
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    distributed.set_pg_timeouts = MagicMock()
    # Flex attention has no backward pass on a CPU.
    llama3.get_attention_config = lambda _: ScaledDotProductAttention.Config()
    write_assets(assets := folder / f"assets-{os.environ['RANK']}")
    config = llama3_debugmodel()
    del config.model_spec.model.layers[1:]
    config.dump_folder, config.hf_assets_path = str(folder), str(assets)
    config.dataloader.dataset_path = str(assets / "texts")
    config.debug.seed, config.activation_checkpoint = 1, None
    config.optimizer.implementation = "for-loop"
    config.checkpoint.enable, config.checkpoint.interval = True, 4
    config.checkpoint.exclude_from_loading = mistakes
    training = config.training
    training.steps, training.seq_len, training.local_batch_size = 30, 16, 2
    training.disable_cuda_graphs, training.mixed_precision_param = True, "float32"
    trainer = config.build()
    trainer.train()
    trainer.close()


train()
