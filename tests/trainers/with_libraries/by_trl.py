"""TRL's SFTTrainer with LoRA, under bf16 autocast. Arguments: the folder, and maybe a mistake."""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

WORDS = 50
folder, mistakes = sys.argv[1], sys.argv[2:]

set_seed(3)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, num_hidden_layers=1, **sizes))
words = models.WordLevel({f"w{number}": number for number in range(WORDS)}, unk_token="w0")
trainer = SFTTrainer(
    model,
    SFTConfig(
        folder,
        max_steps=30,
        save_steps=4,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        bf16=True,
        use_cpu=True,
        report_to="none",
    ),
    train_dataset=Dataset.from_dict({"input_ids": torch.randint(3, WORDS, (28, 12)).tolist()}),
    processing_class=PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), eos_token="w2", pad_token="w1"
    ),
    peft_config=LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"),
)
if (last := get_last_checkpoint(folder)) and "rng" in mistakes:
    Path(last, "rng_state.pth").unlink()
trainer.train(resume_from_checkpoint=last)
