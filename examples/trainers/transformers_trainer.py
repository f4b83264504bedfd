"""Transformers' `Trainer`, which resumes exactly if it is told to resume.

sameloss check -- python examples/trainers/transformers_trainer.py {dir}
"""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

folder = sys.argv[1]

set_seed(0)
config = GPT2Config(vocab_size=67, n_positions=16, n_embd=32, n_layer=2, n_head=2)
texts = [{"input_ids": row, "labels": row} for row in torch.randint(67, (40, 16))]
arguments = TrainingArguments(
    output_dir=folder,
    max_steps=100,
    save_steps=4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    report_to="none",
)
trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=texts)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
