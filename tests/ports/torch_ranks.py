"""A rank of Torch's jobs. The model is that of trainers/fleet_layouts.py, with the same names."""

import gc
import socket
import sys
from collections import OrderedDict
from datetime import timedelta

import torch
import torch._dynamo
import torch.distributed as dist
from ports import jobs
from torch import nn
from torch.distributed import fsdp, pipelining
from torch.distributed.tensor import parallel

WIDTH, HIDDEN, BLOCKS = 11, 14, 6
TIE = {"head.table": "shared_layers.embed.tokens.weight"}


class Embedding(nn.Module):
    def __init__(self):
        super().__init__()
        tables = {"tokens": jobs.VOCABULARY, "places": jobs.LENGTH}
        self.embed = nn.ModuleDict({n: nn.Embedding(rows, WIDTH) for n, rows in tables.items()})

    def forward(self, tokens):
        return self.embed.tokens(tokens) + self.embed.places.weight


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Head(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, x):
        return x @ self.table.T


def build():
    torch.manual_seed(0)
    first = Embedding()
    blocks = {str(n + 1): Block() for n in range(BLOCKS)}
    last = Head(first.embed.tokens.weight)
    return nn.Sequential(OrderedDict(shared_layers=first, **blocks, head=last))


def loss_of(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, foreach=False)


class Rank(jobs.BaseRank):
    def start(self, job):
        self.mapping = TIE
        if self.world > 1:
            meeting = (self.folder / "store").as_uri()
            limit = timedelta(seconds=jobs.SECONDS)
            dist.init_process_group("gloo", meeting, limit, self.world, self.rank)
            sizes = {axis: self._size(axis) for axis in ("pp", "dp", "fsdp", "tp")}
            self.mesh = dist.init_device_mesh("cpu", (*sizes.values(),), mesh_dim_names=(*sizes,))
        if self._size("pp") > 1:
            self._cut(build())
        else:
            self.model = self._sharded(self._large() if "large" in self.words else build())
            self.chunks, self.optimizer = [self.model], adamw(self.model)

    def barrier(self):
        if self.world > 1:
            dist.barrier()

    def train(self, first, last):
        optimizers = self.optimizer if isinstance(self.optimizer, list) else [self.optimizer]
        for step in range(first, last + 1):
            inputs, labels = self._batch(step)
            if self._size("pp") > 1:
                is_first, is_last = self.stages[0].is_first, self.stages[-1].is_last
                self.model.step(*[inputs][:is_first], target=labels if is_last else None)
                self._sum_tied_gradients()
            else:
                loss_of(self.model(inputs), labels).backward()
            for each in optimizers:
                each.step(), each.zero_grad()

    def evaluate(self):
        """FSDP2's root then keeps its gathered parameters."""
        if self._size("pp") == 1:
            with torch.no_grad():
                self.model(self._batch(0)[0])

    def pass_as(self, form):
        forms = {
            "stages": lambda: self.stages,
            "modules": lambda: self.chunks,
            "first module": lambda: self.chunks[0],
            "first stage": lambda: self.stages[0],
        }
        self.model, self.optimizer = forms[form](), self.optimizer[: 1 if "first" in form else None]

    def split_by_hand(self, names, in_list):
        """No object of Torch's says that these are parts of one model."""
        torch.manual_seed(self.rank)
        layers = nn.ModuleDict({names[self.rank]: nn.Linear(2, 2)})
        self.model, self.optimizer, self.mapping = [layers] if in_list else layers, None, None

    def pass_nothing(self):
        self.model = []

    def freeze(self):
        gc.freeze()

    def tie_two_chunks(self):
        """As the first rank of a V schedule has them."""
        whole = build()
        self.model, self.optimizer, self.mapping = [whole[:1], whole[1:]], adamw(whole), None

    def lose_the_store(self):
        """As if the rank that served it had ended."""
        listener = socket.create_server(("127.0.0.1", 0))
        address = listener.getsockname()
        server = dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach())
        client = dist.TCPStore(*address, timeout=timedelta(seconds=5))
        del server
        dist.distributed_c10d._get_default_store = lambda: client

    def add_buffer(self, name):
        layer = self.chunks[0].get_submodule("module" if self._is_ddp else "")
        layer.register_buffer(name, torch.tensor([float(self.rank)]))

    def drift(self):
        next(self.chunks[0].parameters()).data.mul_(2)

    def forget(self):
        self.optimizer.state.clear()

    def bits(self):
        own = (p.detach() for chunk in self.chunks for p in chunk.parameters())
        return [getattr(each, "_local_tensor", each).numpy().tobytes() for each in own]

    @property
    def _is_ddp(self):
        return self._size("dp") > 1 and self._size("fsdp") == 1

    def _size(self, axis):
        return jobs.size(self.words, axis)

    def _large(self):
        """Three matrices of 64 MB, which TP splits by columns."""
        self.mapping = None
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(3)))
        if self._size("tp") > 1:
            parallel.parallelize_module(model, self.mesh["tp"], {"*": parallel.RowwiseParallel()})
        return model

    def _sharded(self, model):
        blocks = [each for each in model if isinstance(each, Block)]
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        for block in blocks if self._size("tp") > 1 else ():
            parallel.parallelize_module(block, self.mesh["tp"], plan)
        if self._is_ddp:
            return nn.parallel.DistributedDataParallel(model)
        for each in (*blocks, model) if self._size("fsdp") > 1 else ():
            fsdp.fully_shard(
                each, mesh=self.mesh[("dp", "fsdp") if self._size("dp") > 1 else "fsdp"]
            )
        return model

    def _cut(self, whole):
        """Each chunk has an optimizer, and the last has a copy of the table."""
        whole.head.table = nn.Parameter(whole.head.table.detach().clone())
        ranks, mesh = self._size("pp"), self.mesh["pp"]
        count = ranks * self._size("chunks")
        own, length = range(mesh.get_local_rank(), count, ranks), len(whole) // count
        self.chunks = [self._sharded(whole[at * length : (at + 1) * length]) for at in own]
        self.stages = [
            pipelining.PipelineStage(chunk, at, count, torch.device("cpu"), group=mesh.get_group())
            for chunk, at in zip(self.chunks, own, strict=True)
        ]
        if count > ranks:
            self.model = pipelining.ScheduleInterleaved1F1B(self.stages, 2, loss_fn=loss_of)
        else:
            self.model = pipelining.Schedule1F1B(self.stages[0], 2, loss_fn=loss_of)
        self.optimizer = [adamw(each) for each in self.chunks]

    def _sum_tied_gradients(self):
        for chunk in self.chunks:
            for name, each in chunk.named_parameters():
                if name in (*TIE, *TIE.values()):
                    local = getattr(each.grad, "_local_tensor", each.grad)
                    dist.all_reduce(local, group=self.mesh["pp"].get_group())

    def _batch(self, step):
        replicas = self._size("dp") * self._size("fsdp")
        replica = self.rank // self._size("tp") % replicas
        return torch.tensor(jobs.tokens(step)).chunk(replicas, 1)[replica]


jobs.serve(Rank, sys.stdout)
