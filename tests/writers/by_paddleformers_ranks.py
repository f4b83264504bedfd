"""paddleformers' Trainer on several ranks, without the flex format.

python tests/writers/by_paddleformers_ranks.py FOLDER [NAME...]
"""

import os
import shutil

import numpy as np
import paddle
from fleet_state import chosen, gathered, keep, make_masters, note_joined
from loaded import OUT
from paddle.distributed import fleet
from trainers.fleet_ranks import size, words
from trainers.with_libraries.paddleformers_layouts import FAMILIES, configuration

# isort: split
from paddleformers.trainer import Trainer, TrainingArguments, set_seed
from paddleformers.transformers.qwen2.modeling import Qwen2ForCausalLMDeprecated
from paddleformers.transformers.qwen3.modeling import Qwen3ForCausalLMDeprecated

LENGTH = 6
ROWS = np.random.default_rng(0).integers(16, size=(64, LENGTH + 1))
LAYOUTS = {
    "llama-tp2-pp2": "llama tp2 pp2",
    "ernie-tp2-pp2-v2": "ernie4_5 tp2 pp2 sharding2 v2",
    "ernie-tp2-v1": "ernie4_5 tp2 sharding2",
    "phi3-tp2": "phi3 tp2",
    "llama-stage2": "llama sharding2 stage2",
    "llama-pp2-hf": "llama pp2 hf",
    "llama-tp2-hf": "llama tp2 hf",
    "llama-masters": "llama tp2 sharding2 v2 half",
}
LOADED = {
    "ernie4_5": FAMILIES["ernie4_5"][0],
    "phi3": FAMILIES["phi3"][0],
    "qwen2": Qwen2ForCausalLMDeprecated,
    "qwen3": Qwen3ForCausalLMDeprecated,
}


class Texts(paddle.io.Dataset):
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return {
            "input_ids": ROWS[index, :-1],
            "attn_mask_startend_row_indices": np.full((1, LENGTH, 1), LENGTH, "int32"),
            "labels": ROWS[index, 1:],
        }


def collate(texts):
    return {name: paddle.to_tensor(np.stack([each[name] for each in texts])) for name in texts[0]}


def train(folder, listener):
    is_sharded = size("sharding") > 1
    arguments = TrainingArguments(
        output_dir="run",
        logging_dir="run/logs",
        save_rng_states=False,
        report_to=["none"],
        max_steps=2,
        save_steps=2,
        learning_rate=0.01,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        tensor_model_parallel_size=size("tp"),
        pipeline_model_parallel_size=size("pp"),
        sharding_parallel_size=size("sharding"),
        sharding=f"stage{size('stage')}" if is_sharded else "",
        split_param=False,
        amp_master_grad=False,
        max_grad_norm=0,
        save_checkpoint_format="sharding_io",
        load_checkpoint_format="sharding_io",
        save_to_hf="hf" in words,
        convert_from_hf=False,
    )
    if "v2" in words:  # the arguments allow it only with half precision, which a CPU lacks
        fleet.fleet._user_defined_strategy.hybrid_configs["sharding_configs"].split_param = True
        arguments.amp_master_grad = True
    set_seed(arguments.seed)
    kind = FAMILIES[words[0]][size("pp") > 1]
    model = kind(configuration(kind))
    trainer = Trainer(model=model, args=arguments, data_collator=collate, train_dataset=Texts())
    if "half" in words:
        save_in_bf16(trainer)
    else:
        trainer.train()
    keep(folder, listener, trainer.optimizer)


def save_in_bf16(trainer):
    """The Trainer then leaves each weight that has a master out of the model's files."""
    trainer.model.to(dtype="bfloat16")
    parameters = trainer.model.parameters()
    adamw = paddle.optimizer.AdamW(parameters=parameters, multi_precision=True)
    trainer.optimizer = fleet.distributed_optimizer(adamw)
    trainer.create_scheduler(2)
    trainer.sharding_io.set_optimizer(trainer.optimizer)
    make_masters(trainer.optimizer)
    trainer.args.bf16, trainer.state.global_step = True, 2
    trainer._save_checkpoint(trainer.model)


def cut_by_the_loader(folder, _):
    """One process saves a model. Then ranks load it, and save their pieces of it."""
    kind, source = LOADED[words[0]], OUT / "source"
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": size("tp")}
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    config = configuration(kind)
    config.num_key_value_heads = 2
    if size("tp") > 1:
        model = kind.from_pretrained(str(source), config=config, dtype="float32")
        options = {"save_checkpoint_format": "sharding_io", "save_to_hf": False}
        model.save_pretrained(os.environ["CHECKPOINT"], **options)
        return
    model = kind(config)
    for each in model.parameters():
        each.set_value(paddle.randn(each.shape))
    shutil.rmtree(source, ignore_errors=True)
    model.save_pretrained(str(source))
    paddle.save(model.state_dict(), str(OUT / "whole"))


os.chdir(OUT)  # so that the saved arguments hold no path
for name, layout in chosen(LAYOUTS).items():
    weights, state = gathered(train, name, layout)
    (OUT / "run/checkpoint-2").rename(OUT / name)
    shutil.rmtree(OUT / "run")
    same = {"lm_head.weight": "model.embed_tokens.weight"} if "llama" in words else {}
    kinds, mapping = ["weights", "optimizer", "scheduler"], ""
    if "hf" in words:
        weights = {key: each.T if "_proj" in key else each for key, each in weights.items()}
        state, mapping = {}, '[files]\noptimizer = ""\n'
    note_joined(name, weights, state, kinds, same, mapping)

for name in chosen({f"{family}-loaded": family for family in LOADED}):
    for layout in ("", "tp2"):
        gathered(cut_by_the_loader, name, f"{name.removesuffix('-loaded')} {layout}")
    note_joined(name, paddle.load(str(OUT / "whole"), return_numpy=True), {}, ["weights"])
