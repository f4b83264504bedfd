"""megatron-core's Mamba and GatedDeltaNet layers, saved on two TP ranks and loaded on one.

Only their forward pass needs the kernels for a GPU, so they are built without those.
"""

import sys
from unittest.mock import MagicMock

KERNELS = "megatron.core.inference.contexts.attention_context.triton.tensor_ops"


def main():
    import torch
    from in_torch import on_ranks
    from loaded import OUT, note
    from trainers.with_libraries import megatron_on_cpu as megatron

    sys.modules[KERNELS] = MagicMock()
    mamba, delta = map(megatron.part, ("ssm.mamba_mixer", "ssm.gated_delta_net"))
    mamba.HAVE_MAMBA_SSM = delta.HAVE_FLA = True
    linear, folder = megatron.part("tensor_parallel"), OUT / "megatron-mixers"
    parts = {"in_proj": linear.ColumnParallelLinear, "out_proj": linear.RowParallelLinear}

    def built(tp):
        megatron.state.initialize_model_parallel(tp)
        config = megatron.part("transformer").TransformerConfig(
            num_layers=2,
            hidden_size=4,
            num_attention_heads=2,
            use_cpu_initialization=True,
            tensor_model_parallel_size=tp,
            mamba_state_dim=2,
            mamba_head_dim=2,
            mamba_num_groups=2,
            linear_conv_kernel_dim=2,
            linear_key_head_dim=2,
            linear_value_head_dim=2,
            linear_num_key_heads=2,
            linear_num_value_heads=2,
        )
        groups = megatron.part("process_groups_config").ProcessGroupCollection
        own = {"pg_collection": groups.use_mpu_process_groups()}
        mixer = mamba.MambaMixer(
            config, mamba.MambaMixerSubmodules(**parts), 4, rmsnorm=False, **own
        )
        layers = {"mamba.layers.0.": (mixer, "mamba.layers.0.", ())}
        for n in range(2):  # a block of like layers stacks them
            net = delta.GatedDeltaNet(config, delta.GatedDeltaNetSubmodules(**parts), **own)
            layers[f"delta.layers.{n}."] = net, "delta.layers.", ((0, n, 2),)
        torch.manual_seed(torch.distributed.get_rank() + 10 * tp)
        for layer, _, _ in layers.values():
            for weight in layer.parameters():
                weight.data.normal_()
        metadata = {"dp_cp_group": own["pg_collection"].dp_cp}
        return layers, {
            name: layer.sharded_state_dict(*place, metadata)
            for name, (layer, *place) in layers.items()
        }

    def save(_):
        folder.mkdir(exist_ok=True)
        megatron.checkpoints.save(built(2)[1], folder)

    def load(_):
        layers, state = built(1)
        loaded, whole = megatron.checkpoints.load(state, folder), {}
        for name, (layer, key, _) in layers.items():
            layer.load_state_dict({n.removeprefix(key): each for n, each in loaded[name].items()})
            whole |= layer.state_dict(prefix=name)
        note(folder.name, {"": whole}, writer="Megatron", last="metadata.json")

    on_ranks(2, save)
    on_ranks(1, load)


if __name__ == "__main__":  # a save starts a process, which imports this module
    main()
