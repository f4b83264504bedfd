"""megatron-core's distributed checkpoints, saved on four ranks. Further arguments choose some.

What is noted is the state of a model and optimizer on one rank, once they have loaded the files.
"""

import re
import sys

SMALL = {"num_layers": 2, "add_bias_linear": False}
MOE = {"num_moe_experts": 2, "add_bias_linear": False, "num_layers": 2}
# Each has its layout, its further settings, and the metadata of its format.
SAVES = {
    "megatron-fp32": ({"tp": 2, "pp": 2, "chunks": 2}, {}, {}),
    "megatron-bf16": ({"tp": 2, "pp": 2}, SMALL | {"half": True}, {}),
    "megatron-unstacked": ({"tp": 2, "pp": 2}, SMALL, {"singleton_local_shards": True}),
    "megatron-experts": ({"pp": 2, "ep": 2}, MOE, {"chained_optim_avoid_prefix": True}),
    "megatron-sharded": ({"tp": 2}, SMALL | {"sharded": True, "half": True}, "fully_reshardable"),
    "megatron-sharded-fp32": ({"pp": 2}, SMALL | {"sharded": True}, "fully_reshardable"),
    "megatron-buckets": ({"tp": 2}, SMALL | {"sharded": True}, "dp_reshardable"),
}
# The local layers save their norms under the names that Transformer Engine's layers have.
NORMS = {
    "input_layernorm.": "self_attention.linear_qkv.layer_norm_",
    "pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_",
}
EXPERT = re.compile(r"local_experts\.\d+")


def main():
    import torch
    from in_torch import on_ranks
    from loaded import OUT, note
    from trainers.with_libraries import megatron_on_cpu as megatron

    def each_training(is_split):
        for name in sys.argv[2:] or SAVES:
            layout, settings, metadata = SAVES[name]
            if isinstance(metadata, str):
                metadata = {"distrib_optim_sharding_type": metadata}
            torch.manual_seed(0)
            training = megatron.Training(**(layout if is_split else {}), **settings)
            yield name, training, metadata, OUT / name / "iter_0000002"
            megatron.state.destroy_model_parallel()

    def state_of(training, metadata, **options):
        chunks = enumerate(training.chunks)
        state = {str(n): each.sharded_state_dict(metadata=dict(metadata)) for n, each in chunks}
        moments = training.optimizer.sharded_state_dict(state, metadata=metadata, **options)
        return state | {"optimizer": moments, "iteration": 2}

    def save(_):
        for _, training, metadata, folder in each_training(is_split=True):
            training.step(0)
            training.step(1)
            folder.mkdir(parents=True, exist_ok=True)
            megatron.checkpoints.save(state_of(training, metadata), folder)
            (folder.parent / "latest_checkpointed_iteration.txt").write_text("2")

    def as_saved(named):
        """Rename the norms, and stack the experts, whose own names the files do not have."""
        found, experts = {}, {}
        for name, each in named.items():
            for own, saved in NORMS.items():
                name = name.replace(own, saved)
            if not EXPERT.search(name):
                found[name] = each
            elif each is not None:
                experts.setdefault(EXPERT.sub("experts", name), []).append(each)
        return found | {name: torch.stack(each) for name, each in experts.items()}

    def moments(training):
        state, steps = {}, {}
        inner = [each.optimizer for each in training.optimizer.chained_optimizers]
        for name, weight in training.chunks[0].named_parameters():
            master = getattr(weight, "main_param", weight)
            owner, slots = next(
                (held, each.state[held])
                for each in inner
                for held in each.state
                if held.data_ptr() == master.data_ptr()
            )
            slots = slots | ({"master": owner} if owner.dtype != weight.dtype else {})
            steps[f"{EXPERT.sub('experts', name)}.step"] = float(slots.pop("step"))
            state |= {f"{name}.{slot}": each.view(weight.shape) for slot, each in slots.items()}
        groups = [{"lr": group["lr"], "betas": group["betas"]} for group in inner[0].param_groups]
        return {"state": as_saved(state) | as_saved(steps), "param_groups": groups}

    def with_own_step(optimizer, weight, tensors):
        """The distributed optimizer has loaded the count, but with Torch's Adam it asks again."""
        own = optimizer._get_main_param_and_optimizer_states(weight)
        set_state(optimizer, weight, {"step": own["step"]} | tensors)

    distributed = megatron.optimizers.DistributedOptimizer
    set_state = distributed._set_main_param_and_optimizer_states
    distributed._set_main_param_and_optimizer_states = with_own_step

    def load(_):
        for name, training, metadata, folder in each_training(is_split=False):
            training.step(5)  # so that the optimizer has a state to load into
            state = state_of(training, metadata, is_loading=True)
            is_flat = name == "megatron-buckets"  # it loads only in the layout that saved it
            loaded = megatron.checkpoints.load({"0": state["0"]} if is_flat else state, folder)
            training.load_weights(loaded)
            parts = {"": as_saved(training.chunks[0].state_dict())}
            parts[""].pop("output_layer._extra_state")  # which Megatron does not save
            if dense := loaded.get("optimizer", {}).pop(
                0, None
            ):  # the experts had a second optimizer
                own = loaded["optimizer"]
                own["state"]["common_step"] = dense["state"]["common_step"]
                for group, saved in zip(own["param_groups"], dense["param_groups"], strict=False):
                    group.update(saved)
            if not is_flat:
                training.optimizer.load_state_dict(loaded["optimizer"])
                parts["optimizer/"] = moments(training)
            count = sum(each.numel() for each in training.chunks[0].parameters())
            facts = {"writer": "Megatron", "last": "metadata.json", "step": 2, "parameters": count}
            note(f"{name}/{folder.name}", parts, others="common/|sharded/", **facts)

    on_ranks(4, save)
    on_ranks(1, load)


if __name__ == "__main__":  # a save starts a process, which imports this module
    main()
