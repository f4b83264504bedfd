"""DeepSpeed inside the Trainer and accelerate, and its saves that cannot be joined."""

import importlib
import os

import torch
from in_torch import on_two_ranks
from loaded import OUT, note
from torch import nn
from trainers.with_libraries.deepspeed_on_cpu import deepspeed

MERGER = importlib.import_module("deepspeed.utils.zero_to_fp32")


def config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 100, "allgather_bucket_size": 100}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero | more}


def llama():
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "vocab_size": 11}
    settings = transformers.LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(settings)


def note_merged(name, tag, count, **facts):
    if torch.distributed.get_rank() == 0:
        merged = MERGER.get_fp32_state_dict_from_zero_checkpoint(OUT / name, tag)
        last = f"{tag}/zero_pp_rank_1_mp_rank_00_optim_states.pt"
        note(name, {f"{tag}/model/": merged}, others="", parameters=count, last=last, **facts)


def inside_trainers(_):
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", ACCELERATE_USE_CPU="false")
    transformers = importlib.import_module("transformers")
    count, tokens = llama().num_parameters(), torch.arange(5)
    settings = config(3, stage3_gather_16bit_weights_on_model_save=True)
    arguments = transformers.TrainingArguments(
        OUT / "trainer",
        per_device_train_batch_size=2,
        max_steps=2,
        save_steps=2,
        optim="adamw_torch",
        deepspeed=settings,
        ddp_backend="gloo",
    )
    texts = [{"input_ids": tokens, "labels": tokens}] * 8
    trainer = transformers.Trainer(llama(), arguments, train_dataset=texts)
    trainer.train()
    torch.distributed.barrier()
    facts = {"writer": "Transformers' Trainer", "step": 2}
    note_merged("trainer/checkpoint-2", "global_step2", count, **facts)
    trainer.accelerator.save_state(OUT / "accelerate")
    torch.distributed.barrier()
    note_merged("accelerate", "pytorch_model", count, writer="accelerate", step=2)


def engine_for(model, settings, groups=None):
    optimizer = torch.optim.Adam(groups or model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def in_stages(_):
    deepspeed.init_distributed("gloo")
    layers = [nn.Linear(3, 3), nn.Linear(3, 3)]
    stages = deepspeed.pipe.PipelineModule(layers, num_stages=2, loss_fn=nn.MSELoss())
    engine_for(stages, config(1)).save_checkpoint(OUT / "unjoined-pipeline", "tag")


def with_experts(_):
    mixture = importlib.import_module("deepspeed.moe.layer").MoE(4, nn.Linear(4, 4), 2, ep_size=2)
    split = importlib.import_module("deepspeed.moe.utils").configure_moe_param_groups
    engine = engine_for(nn.Sequential(mixture), config(2), split(list(mixture.parameters())))
    engine.save_checkpoint(OUT / "unjoined-experts", "tag")


def with_tp(_):
    settings = config(1) | {"tensor_parallel": {"autotp_size": 2}}
    engine_for(llama(), settings).save_checkpoint(OUT / "unjoined-tp", "tag")


def without_frozen(_):
    """As for LoRA. DeepSpeed leaves the tied name of a frozen weight in, with no values."""
    model = llama().requires_grad_(False)
    optimizer = torch.optim.SGD(model.model.norm.requires_grad_().parameters(), 0.1, momentum=0.9)
    settings = config(3, stage3_param_persistence_threshold=0)
    settings["zero_allow_untested_optimizer"] = True
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    engine.backward(engine(torch.arange(5)[None]).logits.sum())
    engine.step()
    engine.save_checkpoint(OUT / "lora", "tag", exclude_frozen_parameters=True)
    moment = deepspeed.utils.safe_get_full_optimizer_state(
        model.model.norm.weight, "momentum_buffer"
    )
    if torch.distributed.get_rank() == 0:
        merged = MERGER.get_fp32_state_dict_from_zero_checkpoint(OUT / "lora")
        state = {"state.model.norm.weight.momentum_buffer": moment}
        note("lora/tag", {"": merged, "optimizer/": state}, parameters=8)


def flat_without_zero(_):
    settings = config(0) | {"bf16": {"enabled": True}, "optimizer": {"type": "Adam", "params": {}}}
    model = nn.Linear(3, 3)
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
    engine[0].save_checkpoint(OUT / "unjoined-flat", "tag")


for each in (without_frozen, flat_without_zero, in_stages, with_experts, with_tp, inside_trainers):
    on_two_ranks(each)
