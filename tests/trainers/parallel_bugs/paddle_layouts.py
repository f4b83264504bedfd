"""The Paddle model on two ranks: under DataParallel, and under fleet."""

from contextlib import nullcontext
from functools import partial

import paddle
import paddle.distributed as dist
import recipe
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.distributed.fleet.utils import sequence_parallel_utils as sequence
from paddle.nn import functional
from paddle_model import Block, FinalNorm, Model, OneProcess, TiedHead, count, summed_loss
from recipe import BATCH, LAYERS, RANKS, VOCABULARY, WIDTH

MICRO_BATCHES = 2


def summed(number):
    total = paddle.to_tensor([float(number)])
    dist.all_reduce(total)
    return total.item()


class Data(OneProcess):
    BUGS = ("sampler-seeds", "mean-of-means")

    def wrap(self):
        dist.init_parallel_env()
        self.model = paddle.DataParallel(self.model)

    def batch(self, step):
        seed = self.options.seed
        shuffling_seed = seed + self.rank if self.bug == "sampler-seeds" else seed
        tokens, labels = recipe.global_batch(seed, step, shuffling_seed)
        return tokens[self.rank :: RANKS], labels[self.rank :: RANKS]

    def backward(self, tokens, labels):
        mean_count, total = summed(count(labels)) / RANKS / MICRO_BATCHES, 0.0
        micro_batches = zip(tokens.chunk(MICRO_BATCHES), labels.chunk(MICRO_BATCHES), strict=True)
        for number, (some_tokens, some_labels) in enumerate(micro_batches, 1):
            divisor = count(some_labels) if self.bug == "mean-of-means" else mean_count
            with self.model.no_sync() if number < MICRO_BATCHES else nullcontext():
                loss = summed_loss(self.model(some_tokens), some_labels) / divisor / MICRO_BATCHES
                loss.backward()
            total += loss.item()
        return summed(total) / RANKS


class Fleet(OneProcess):
    def __init__(self, options, rank):
        strategy = fleet.DistributedStrategy()
        self.configure(strategy, options.bug)
        fleet.init(is_collective=True, strategy=strategy, log_level="WARNING")
        super().__init__(options, rank)

    def wrap(self):
        self.model = fleet.distributed_model(self.model)
        self.optimizer = fleet.distributed_optimizer(self.optimizer)


class Sharding(Fleet):
    BUGS = ("unreduced-shards",)

    def configure(self, strategy, bug):
        strategy.hybrid_configs = {"dp_degree": 1, "sharding_degree": RANKS}
        strategy.hybrid_configs["pp_configs"].sharding_comm_overlap = bug == "unreduced-shards"

    def backward(self, tokens, labels):
        own_tokens, own_labels = (whole.chunk(RANKS)[self.rank] for whole in (tokens, labels))
        loss = summed_loss(self.model(own_tokens), own_labels) / count(labels) * RANKS
        loss.backward()
        return summed(loss.item()) / RANKS


class RowWithEarlyBias(meta_parallel.RowParallelLinear):
    def forward(self, x):
        part = functional.linear(x, self.weight, self.bias)
        return mp_ops._mp_allreduce(part, group=self.model_parallel_group)


class Tensor(Fleet):
    BUGS = ("row-bias", "replicas-in-norm")

    def configure(self, strategy, _):
        strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": RANKS}
        strategy.hybrid_configs["mp_configs"].need_broadcast_data = False  # both have the batch

    def build(self):
        row = RowWithEarlyBias if self.bug == "row-bias" else meta_parallel.RowParallelLinear
        model = Model(
            self.options,
            column=partial(meta_parallel.ColumnParallelLinear, gather_output=False),
            row=partial(row, input_is_parallel=True),
        )
        if self.bug == "replicas-in-norm":
            model.head.weight.is_distributed = True
        return model


class SequenceModel(Model):
    """Between the embedding and the head, the first axis is this rank's part of the sequence."""

    def forward(self, tokens):
        x = sequence.ScatterOp.apply(self.embed(tokens).transpose([1, 0, 2]).contiguous())
        x = sequence.GatherOp.apply(self.norm(self.blocks(x)))
        return self.head(x.transpose([1, 0, 2]))


class Sequence(Tensor):
    BUGS = ("unsummed-norms",)

    def build(self):
        model = SequenceModel(
            self.options,
            column=partial(sequence.ColumnSequenceParallelLinear, gather_output=False),
            row=partial(sequence.RowSequenceParallelLinear, input_is_parallel=True),
            sequence_first=True,
        )
        for name, parameter in model.named_parameters():
            if "norm." in name and self.bug != "unsummed-norms":
                sequence.mark_as_sequence_parallel_parameter(parameter)
        sequence.register_sequence_parallel_allreduce_hooks(model, 1, False)
        return model


class Pipeline(Fleet):
    BUGS = ("unsummed-tie", "layer-offset")

    def configure(self, strategy, _):
        strategy.hybrid_configs = {"dp_degree": 1, "pp_degree": RANKS}
        strategy.pipeline_configs = {
            "accumulate_steps": MICRO_BATCHES,
            "micro_batch_size": BATCH // MICRO_BATCHES,
        }

    def build(self):
        describe, (embed, head) = meta_parallel.LayerDesc, self.ends()
        blocks = [describe(Block, self.options.bf16) for _ in range(LAYERS)]
        model = meta_parallel.PipelineLayer(
            [embed, *blocks, describe(FinalNorm, WIDTH), head],
            topology=fleet.get_hybrid_communicate_group().topology(),
            loss_fn=self.loss,
            seg_method="layer:Block",
        )
        for shared in model.shared_layers.values():  # or fleet's clip counts both copies
            shared.weight.is_firstly_shared = self.rank == 0
        return model

    def ends(self):
        describe, sizes = meta_parallel.LayerDesc, (VOCABULARY, WIDTH)
        if self.options.model != "tied":
            head = describe(nn.Linear, WIDTH, VOCABULARY, bias_attr=False)
            return describe(nn.Embedding, *sizes), head
        if self.bug == "unsummed-tie":
            return describe(nn.Embedding, *sizes), describe(TiedHead)
        return [
            meta_parallel.SharedLayerDesc("embed", nn.Embedding, forward, "weight", *sizes)
            for forward in (None, TiedHead.forward)
        ]

    def stored_name(self, name):
        """A pipeline names each layer by its place in the whole list."""
        place, _, rest = name.partition(".")
        if place == "shared_layers":
            return rest
        per_stage = LAYERS // RANKS
        numbers = [n % per_stage if self.bug == "layer-offset" else n for n in range(LAYERS)]
        layers = ["embed", *(f"blocks.{number}" for number in numbers), "norm", "head"]
        return f"{layers[int(place)]}.{rest}"

    def loss(self, logits, labels):
        """fleet averages over the micro-batches, and their sum is what is wanted."""
        return summed_loss(logits, labels) / self.label_count * MICRO_BATCHES

    def train(self, tokens, labels):
        self.label_count = count(labels)
        return self.model.train_batch([tokens, labels], self.optimizer).item()
