"""distilgpt2, as the hub has it."""

import huggingface_hub
import safetensors.torch
from loaded import OUT, note

wanted = ["config.json", "model.safetensors", "tokenizer.json", "merges.txt"]
folder = OUT / "distilgpt2"
huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=wanted, local_dir=folder)
note("distilgpt2", {"": safetensors.torch.load_file(folder / wanted[1])}, state=["weights"])
