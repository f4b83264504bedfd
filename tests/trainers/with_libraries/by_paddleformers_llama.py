"""paddleformers' Llama under its own Trainer, written for GPUs. It resumes in any layout, by flex.

    python -m paddle.distributed.launch --gpus 0,1 by_paddleformers_llama.py FOLDER tp|pp LOST

LOST is `none`, or `moments` to zero the Adam moments of one norm after the load. With
`tied`, the head shares the embedding, and the Trainer itself loses moments.
"""

import sys

import numpy as np
import paddle
from paddleformers.trainer import (
    Trainer,
    TrainerCallback,
    TrainingArguments,
    get_last_checkpoint,
    set_seed,
)
from paddleformers.transformers import LlamaConfig, LlamaForCausalLM, LlamaForCausalLMPipe

VOCABULARY, LENGTH = 16, 6
folder, layout, lost = sys.argv[1:]
world = paddle.distributed.get_world_size()
ROWS = np.random.default_rng(0).integers(VOCABULARY, size=(400, LENGTH + 1))


class Texts(paddle.io.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {
            "input_ids": ROWS[index, :-1],
            # Without this mask, a Pipe class attends to later tokens.
            "attn_mask_startend_row_indices": np.full((1, LENGTH, 1), LENGTH, "int32"),
            "labels": ROWS[index, 1:],
        }


def collate(texts):
    return {name: paddle.to_tensor(np.stack([each[name] for each in texts])) for name in texts[0]}


class LoseMoments(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        if state.global_step:
            for name, each in trainer.optimizer.sharded_state_dict(
                model.sharded_state_dict()
            ).items():
                if name.startswith("model.layers.1.input_layernorm.weight.moment"):
                    each.local_tensor.zero_()


arguments = TrainingArguments(
    output_dir=folder,
    report_to=["none"],
    max_steps=100,
    save_steps=4,
    logging_steps=1,
    learning_rate=0.01,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    tensor_model_parallel_size=world if layout == "tp" else 1,
    pipeline_model_parallel_size=world if layout == "pp" else 1,
    amp_master_grad=False,
    max_grad_norm=0,  # with a clip and no master gradients, the Trainer raises under fleet
    save_checkpoint_format="flex_checkpoint",
    load_checkpoint_format="flex_checkpoint",
    save_to_hf=False,
    convert_from_hf=False,
)
paddle.set_device(arguments.device)
set_seed(arguments.seed)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=16,
    intermediate_size=12,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=4,
    tie_word_embeddings=lost == "tied",
    pad_token_id=None,  # or the plain model reads token 0 as zeros
    tensor_model_parallel_size=arguments.tensor_model_parallel_size,
    tensor_parallel_rank=arguments.tensor_parallel_rank,
    pipeline_model_parallel_size=arguments.pipeline_model_parallel_size,
)
model = (LlamaForCausalLMPipe if layout == "pp" else LlamaForCausalLM)(config)
callbacks = [LoseMoments()] if lost == "moments" else []
trainer = Trainer(
    model=model, args=arguments, data_collator=collate, train_dataset=Texts(), callbacks=callbacks
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
