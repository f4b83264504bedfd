"""One small model under many of Paddle's layouts, such as `tp2 pp2 sharding2 v2`.

With `loads`, the ranks load the optimizer that the same layout saved after step 1, and make step 2.
"""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel as parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import mix_precision_utils
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequences
from trainers.fleet_ranks import READER, as_paddle_has_it, serve, size, words

VOCABULARY, WIDTH, HIDDEN, LENGTH, BLOCKS, BATCH = 22, 11, 14, 4, 6, 24


def fill(parameter, seed, axis=None):
    """Give it this rank's piece of values that are the same in every layout."""
    shape, ranks = list(parameter.shape), 1 if axis is None else size("tp")
    shape[axis or 0] *= ranks
    whole = np.random.default_rng(seed).normal(0, 0.3, shape).astype("float32")
    parameter.set_value(np.split(whole, ranks, axis or 0)[dist.get_rank() % ranks].copy())


class Embedding(nn.Layer):
    def __init__(self):
        super().__init__()
        kind = parallel.VocabParallelEmbedding if size("tp") > 1 else nn.Embedding
        self.tokens, self.places = kind(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        fill(self.tokens.weight, 100, 0), fill(self.places.weight, 101)

    table = property(lambda self: self.tokens.weight)

    def forward(self, tokens):
        return self.tokens(tokens) + self.places(paddle.arange(LENGTH))

    def logits(self, x):
        if size("tp") > 1:
            x = mp_ops._c_identity(x, self.tokens.model_parallel_group)
        return paddle.matmul(x, self.table, transpose_y=True)


class Head(nn.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return paddle.matmul(single(x), self.table, transpose_y=True)


class Block(nn.Layer):
    def __init__(self, number):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        if size("tp") == 1:
            self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias_attr=False)
        else:
            column, row = parallel.ColumnParallelLinear, parallel.RowParallelLinear
            if "sp" in words:
                column = sequences.ColumnSequenceParallelLinear
                row = sequences.RowSequenceParallelLinear
            self.up = column(WIDTH, HIDDEN, has_bias=True, gather_output=False)
            self.down = row(HIDDEN, WIDTH, has_bias=False, input_is_parallel=True)
        fill(self.up.weight, number, 1), fill(self.up.bias, 10 + number, 0)
        fill(self.down.weight, 20 + number, 0), fill(self.norm.bias, 30 + number)

    def forward(self, x):
        x = single(x)
        if "sp" not in words:
            return x + self.down(self.up(self.norm(x)).tanh())
        own = sequences.ScatterOp.apply(self.norm(x))
        return x + sequences.GatherOp.apply(self.down(self.up(own).tanh()))


class Plain(nn.Layer):
    """It has the names of a `PipelineLayer` of one stage."""

    def __init__(self):
        super().__init__()
        self.shared_layers = nn.LayerDict({"embed": Embedding()})
        self.blocks = [self.add_sublayer(str(n + 1), Block(n)) for n in range(BLOCKS)]
        self.head = Head(self.shared_layers["embed"].table)

    def forward(self, tokens):
        x = self.shared_layers["embed"](tokens)
        for block in self.blocks:
            x = block(x)
        return self.shared_layers["embed"].logits(x) if size("tp") > 1 else self.head(x)


def single(x):
    return x[0] if isinstance(x, list | tuple) else x  # DualPipeV passes lists


def loss_of(logits, labels):
    if size("tp") > 1:
        return parallel.ParallelCrossEntropy()(logits, labels.unsqueeze(-1)).mean()
    return nn.functional.cross_entropy(single(logits), single(labels))


def pipeline():
    is_v = "dualpipe" in words
    if is_v:
        ends = [
            parallel.LocalSharedLayerDesc("embed", Embedding, None, "table"),
            parallel.LocalSharedLayerDesc("embed", Head, None, "table"),
        ]
    else:
        ends = [
            parallel.SharedLayerDesc("embed", Embedding, f, "table")
            for f in (None, Embedding.logits)
        ]
    return parallel.PipelineLayer(
        [ends[0], *(parallel.LayerDesc(Block, n) for n in range(BLOCKS)), ends[1]],
        topology=fleet.get_hybrid_communicate_group().topology(),
        loss_fn=loss_of,
        seg_method="uniform" if is_v else "layer:Block",
        num_virtual_pipeline_stages=size("chunks"),
        **({"use_dualpipev": True} if is_v else {}),
    )


def adamw(model):
    clip = nn.ClipGradByGlobalNorm(1e-3) if "clip" in words else None
    return paddle.optimizer.AdamW(
        1e-2, epsilon=1e-3, parameters=model.parameters(), grad_clip=clip, multi_precision=True
    )


def with_fleet():
    strategy, is_grouped = fleet.DistributedStrategy(), size("stage") > 1
    strategy.hybrid_configs = {
        "mp_degree": size("tp"),
        "pp_degree": size("pp"),
        "sharding_degree": size("sharding"),
        "dp_degree": size("dp"),
        "pp_configs": {
            "use_dualpipev": "dualpipe" in words,
            "best_unbalanced_scheduler": "balanced" in words,
        },
    }
    rows = BATCH // size("dp") // size("sharding") // size("micro")
    strategy.pipeline_configs = {"accumulate_steps": size("micro"), "micro_batch_size": rows}
    options = strategy.hybrid_configs["sharding_configs"]
    options.split_param, options.comm_overlap = "v2" in words, "overlap" in words
    options.tensor_fusion = "fusion" in words
    options.comm_buffer_size_MB = 0 if "small_buffers" in words else 256
    fleet.init(is_collective=True, strategy=strategy, log_level="ERROR")
    model = pipeline() if size("pp") > 1 else Plain()
    if "half" in words:
        model.to(dtype="bfloat16")
    optimizer = adamw(model)
    if "main_grad" in words:
        mix_precision_utils.MixPrecisionLayer(model)
        optimizer = mix_precision_utils.MixPrecisionOptimizer(optimizer)
    if is_grouped:  # the norms are too small for stage 3 to slice
        level = "os_g" if size("stage") == 2 else "p_g_os"
        return dist.sharding.group_sharded_parallel(model, optimizer, level, segment_size=WIDTH)[:2]
    return fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)


def with_auto_parallel(mesh):
    model = Plain()
    for block in model.blocks if size("mp") > 1 else ():
        block.up.weight = dist.shard_tensor(
            block.up.weight, mesh, [dist.Replicate(), dist.Shard(1)]
        )
        block.down.weight = dist.shard_tensor(
            block.down.weight, mesh, [dist.Replicate(), dist.Shard(0)]
        )
    model = dist.parallelize(model, mesh=mesh, config={"dp_config": {"sharding_level": 0}})[0]
    stage = getattr(dist, f"ShardingStage{size('zero')}")("dp", mesh) if size("dp") > 1 else None
    return model, dist.shard_optimizer(adamw(model), stage)


def save(inner, path):
    state = paddle.optimizer.Optimizer.state_dict(inner)
    if "auto" in words:
        dist.save_state_dict(state, str(path))
    else:
        paddle.save(state, f"{path}-{dist.get_rank()}.pdopt")


def load(optimizer, inner, path):
    if "auto" in words:  # it loads only into tensors that exist
        block = paddle.static.default_main_program().global_block()
        optimizer._create_accumulators(block, inner._parameter_list)
        dist.load_state_dict(paddle.optimizer.Optimizer.state_dict(inner), str(path))
    else:
        file = f"{path}-{dist.get_rank()}.pdopt"
        inner.set_state_dict(paddle.load(file, return_numpy="arrays" in words))


def train(folder, listener):
    replicas = size("dp") * size("sharding")
    if "auto" in words:
        dist.init_parallel_env()
        mesh = dist.ProcessMesh(
            np.arange(replicas * size("mp")).reshape(replicas, -1), ["dp", "mp"]
        )
        model, optimizer = with_auto_parallel(mesh)
    elif words == ["reference"]:
        optimizer = adamw(model := Plain())
    else:
        model, optimizer = with_fleet()
        grid = fleet.get_hybrid_communicate_group()
        replica = grid.get_data_parallel_rank() + grid.get_sharding_parallel_rank()
    inner, saved = READER.optimizers.inside(optimizer)[0], folder.parent / "saved"
    if "loads" in words:
        load(optimizer, inner, saved)
    if "half" in words:  # a CPU has no kernel to train in it, so this only makes the masters
        if "v2" in words:
            optimizer._inner_opt._assign_slice_grad()
        if size("stage") == 1:
            stepped = [each for each in inner._parameter_list if each._is_initialized()]
            inner._create_accumulators(paddle.static.default_main_program().global_block(), stepped)
        listener.update_starts(inner)
    for step in () if "half" in words else (2,) if "loads" in words else (1, 2):
        tokens = np.random.default_rng(step).integers(VOCABULARY, size=(2, BATCH, LENGTH))
        if "auto" in words:
            batch = [dist.shard_tensor(each, mesh, [dist.Shard(0)]) for each in tokens]
        else:
            share = tokens if replicas == 1 else np.split(tokens, replicas, 1)[replica]
            batch = [paddle.to_tensor(each.copy()) for each in share]
        if size("pp") > 1:
            model.train_batch(batch, optimizer)
        else:
            loss_of(model(batch[0]), batch[1]).backward()
            if words == ["reference"]:
                listener.updates.append(as_paddle_has_it(model, optimizer))
            optimizer.step()
            optimizer.clear_grad()
        if step == 1:
            save(inner, saved)


if __name__ == "__main__":
    serve(train)
