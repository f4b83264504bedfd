"""DeepSpeed's ZeRO on three ranks. Further arguments choose among the saves below.

The weights are noted as `zero_to_fp32` merges them, and the rest as a new engine loads it.
"""

import importlib
import sys

import torch
from in_torch import on_ranks
from loaded import OUT, note
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from trainers.with_libraries.deepspeed_on_cpu import deepspeed

BF16, FP16 = {"bf16": {"enabled": True}}, {"fp16": {"enabled": True, "initial_scale_power": 4}}
OWN_ADAM = {"optimizer": {"type": "AdamW", "params": {"lr": 0.01}}}
# Each has its stage, its further settings of ZeRO, and its other settings.
SAVES = {
    "zero-0": (0, {}, {}),
    "zero-0-bf16": (0, {}, BF16),
    "zero-1": (1, {}, {}),
    "zero-1-bf16-optimizer": (1, {}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero-1-elastic": (1, {"elastic_checkpoint": True}, OWN_ADAM),
    "zero-2-bf16": (2, {}, BF16),
    "zero-2-fp16": (2, {}, FP16),
    "zero-2-aligned": (2, {"parameter_alignment": True}, BF16),
    "zero-2-round-robin": (2, {"round_robin_gradients": True}, {}),
    "zero-2-own-adam": (2, {"offload_optimizer": {"device": "cpu"}}, BF16 | OWN_ADAM),
    "zero-3": (3, {"sub_group_size": 8}, {}),
    "zero-3-bf16": (3, {"stage3_param_persistence_threshold": 0}, BF16),
    "zero-3-fp16": (3, {}, FP16),
    "zero-3-own-adam": (3, {}, OWN_ADAM),
}
MERGER = importlib.import_module("deepspeed.utils.zero_to_fp32")
SLOTS, WRAPPER = ("exp_avg", "exp_avg_sq"), "._checkpoint_wrapped_module"
type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # it is only slow


class Model(nn.Module):
    """It has tied, frozen and recomputed layers, buffers, and sizes that three does not divide."""

    def __init__(self):
        super().__init__()
        self.table, self.frozen = nn.Embedding(7, 4), nn.Linear(4, 5).requires_grad_(False)
        self.inner, self.norm = checkpoint_wrapper(nn.Linear(5, 4)), nn.LayerNorm(4)
        self.gain, self.head = nn.Parameter(torch.tensor([1.5])), nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("shift", torch.randn(4))
        self.register_buffer("count", torch.tensor(5))

    def forward(self, tokens):
        hidden = self.norm(self.inner(self.frozen(self.table(tokens)))) * self.gain
        return self.head(hidden + self.shift.to(hidden.dtype)).float().square().mean()


def trained(model):
    named = ((n.replace(WRAPPER, ""), p) for n, p in model.named_parameters())
    return {name: each for name, each in named if each.requires_grad}


def engine_for(name):
    stage, zero, settings = SAVES[name]
    torch.manual_seed(0)
    model = Model()
    parameters = trained(model).values()
    groups = [
        {"params": [each for each in parameters if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in parameters if each.shape == (4,)], "weight_decay": 0.0},
        {"params": [model.gain], "betas": (0.8, 0.9)},  # most ranks get only padding
    ]
    buckets = {"reduce_bucket_size": 100, "allgather_bucket_size": 100}
    config = settings | {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, **buckets, **zero},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}},
    }
    given = {"model_parameters": groups}
    if "optimizer" not in settings:
        given = {"optimizer": torch.optim.AdamW(groups)}
    return deepspeed.initialize(model=model, config=config, **given)[0]


def without_zero(engine):
    is_half = hasattr(engine.optimizer, "fp32_groups")
    inner = engine.optimizer.optimizer if is_half else engine.optimizer
    saved = inner.state_dict()
    if is_half:
        masters = (each for group in inner.param_groups for each in group["params"])
        saved["state"] = {n: saved["state"][n] | {"master": m} for n, m in enumerate(masters)}
    return engine.module.state_dict(), saved


def masters(engine, folder):
    if type(engine.optimizer).__name__ == "BF16_Optimizer":  # the merger refuses its files
        full = deepspeed.utils.safe_get_full_fp32_param
        return {name: full(each) for name, each in trained(engine.module).items()}
    merged = MERGER.get_fp32_state_dict_from_zero_checkpoint(folder)
    return {name.replace(WRAPPER, ""): each for name, each in merged.items()}


def with_zero(engine, folder):
    merged = masters(engine, folder)
    model, inner, state = engine.module.state_dict(), engine.optimizer.optimizer, {}
    first = next(iter(inner.state.values()))
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._lazy_init_hp_params_optimizer_state()  # or else its next step does
    for name, parameter in trained(engine.module).items():
        full = deepspeed.utils.safe_get_full_optimizer_state
        state[name] = {slot: full(parameter, slot) for slot in SLOTS} | {"step": first["step"]}
    if engine.zero_optimization_stage() == 3:
        model = merged
    elif model["gain"].dtype == torch.float32:
        model |= merged
    else:
        state = {name: slots | {"master": merged[name]} for name, slots in state.items()}
    groups = [{k: v for k, v in each.items() if k != "params"} for each in inner.param_groups]
    return model, {
        "state": state,
        "param_groups": {} if engine.zero_elastic_checkpoint() else groups,
    }


def train(rank):
    for name in sys.argv[2:] or SAVES:
        engine, stage = engine_for(name), SAVES[name][0]
        torch.manual_seed(rank)
        for _ in range(3):
            engine.backward(engine(torch.randint(7, (2, 3))))
            engine.step()
        engine.save_checkpoint(OUT / name)
        engine = engine_for(name)
        engine.load_checkpoint(OUT / name)
        model, optimizer = with_zero(engine, OUT / name) if stage else without_zero(engine)
        facts = {"writer": "DeepSpeed", "step": 3, "parameters": 91}
        if stage:
            facts["last"] = max(each.name for each in OUT.glob(f"{name}/*/*_optim_states.pt"))
        if rank == 0:
            note(f"{name}/global_step3", {"": model, "optimizer/": optimizer}, **facts)


on_ranks(3, train)
