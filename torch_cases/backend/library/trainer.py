"""Trains one of Transformers' own models, by its own parallel plans, loss and checkpoints."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.distributed import DistributedConfig, checkpoint

from sameloss.common.arrays import Array
from sameloss.common.checkpoint import huggingface
from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.data import Batch
from sameloss.common.models.table import Parameter
from sameloss.common.optimizers.rule import STEP
from sameloss.common.recording import state
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.places import Places
from sameloss.common.state.regions import Shard
from sameloss.suite.backend import libraries
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Saving, Stepped, Unsupported
from sameloss.suite.worker.workarounds import unproven
from sameloss.torch_cases.backend import device
from sameloss.torch_cases.backend.library import publishing
from sameloss.torch_cases.backend.live.optimizers import state_or_zeros
from sameloss.torch_cases.backend.live.tensors import local
from sameloss.torch_cases.backend.training import optimizer, workarounds

OPTIMIZER, SCHEDULER = "optimizer", "scheduler.pt"


def _values(tensor: Tensor) -> Array:
    values: Array = local(tensor).numpy(force=True)
    return values


class Trainer:
    def __init__(self, context: RankContext, recipe: Recipe, published: Path) -> None:
        self.context, self.recipe = context, recipe
        publishing.stay_offline()
        choose_device(context)
        self.open(published)
        live = {name: _values(tensor) for name, tensor in self._held().items()}
        self.places = Places(huggingface.weights(published), live)
        self.strays = self.places.strays & dict(self.model.named_parameters()).keys()
        self.facts = {libraries.SPLIT: self._split()}

    def open(self, folder: Path) -> None:
        """Build the model from a folder, with a new optimizer."""
        try:
            self.model = publishing.from_pretrained(folder, **self._placement()).train()
        except ValueError as error:
            if "_plan`. Pass" in str(error):
                raise Unsupported(f"in Transformers, {str(error).partition('. Pass')[0]}") from None
            raise
        for name, layer in self.model.named_modules():
            # Only an expert can get a single token, and FSDP2 computes with gathered copies.
            if name.endswith(".experts") and self.context.layout.dp == 1:
                workarounds.align(layer)
        (self.optimizer,) = optimizer.build_optimizers(self.model, self.recipe)
        self.scheduler = optimizer.build_scheduler(self.optimizer, self.recipe.schedule)

    def _placement(self) -> dict[str, Any]:
        layout = self.context.layout
        if layout.world == 1:
            return {"device_map": device.device_of(self.context)}
        sizes = {
            "fsdp_size" if layout.sharding or layout.ep > 1 else "dp_replicate_size": layout.dp
        }
        if layout.ep > 1:  # Transformers splits the experts over the TP ranks too
            sizes["ep_size"] = layout.ep * layout.tp
        return {"distributed_config": DistributedConfig(tp_size=layout.tp, **sizes)}

    def _split(self) -> str:
        axes = {
            axis
            for each in self.model.parameters()
            if isinstance(each, DTensor)
            for index, axis in enumerate(each.device_mesh.mesh_dim_names)
            if each.device_mesh.size(index) > 1 and not each.placements[index].is_replicate()
        }
        return libraries.split(tp="tp" in axes, ep="ep" in axes, sharding="fsdp" in axes)

    def _held(self) -> dict[str, Tensor]:
        return dict([*self.model.named_parameters(), *self.model.named_buffers()])

    def train(self, batch: Batch) -> Stepped:
        count, total = self.recipe.data.micro_batches(self.context.layout.dp), 0.0
        for index in range(count):
            tokens = torch.tensor(batch.share(index, count).tokens).to(
                device.device_of(self.context)
            )
            loss = self.model(input_ids=tokens, labels=tokens, use_cache=False).loss
            (loss / count).backward()
            total += loss.item() / count
        rate = self.optimizer.param_groups[0]["lr"]
        gradients: list[Shard] = []
        for name, parameter in self.model.named_parameters():
            if isinstance(grad := parameter.grad, DTensor):  # it may still be a partial sum
                grad = grad.redistribute(placements=parameter.placements)
            if grad is not None:
                gradients += self.places.shards(name, _values(grad), state.gradient_key)
        if self.recipe.clip:
            self._clip(self.recipe.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        return Stepped(total, rate, gradients, optimizer.settings([self.model], [self.optimizer]))

    def _clip(self, limit: float) -> None:
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        norm = optimizer.squared_norm(gradients, device.device_of(self.context)).sqrt()
        factor = (limit / (norm + 1e-6)).clamp(max=1)
        for grad in gradients:
            local(grad).mul_(factor)

    def _slots(self, parameter: Tensor) -> dict[str, Tensor]:
        row = Parameter("", tuple(parameter.shape), trains=parameter.requires_grad)
        return state_or_zeros(self.optimizer, parameter, row, self.recipe.optimizer)

    def tensors(self) -> Iterator[Shard]:
        for name, tensor in self._held().items():
            yield from self.places.shards(name, _values(tensor), state.parameter_key)
            for slot, held in self._slots(tensor).items():
                key = partial(state.optimizer_key, slot=slot)
                if slot == STEP:
                    yield from (Shard.whole(key(n), int(held)) for n in self.places.names(name))
                else:
                    yield from self.places.shards(name, _values(held), key)

    def scalars(self) -> dict[str, float]:
        return {state.SCHEDULER_STEP: self.scheduler.last_epoch}

    def restore(self, saved: Mapping[str, Array]) -> None:
        if weights := state.weights_in(saved):
            for name, tensor in self._held().items():
                values = self.places.filled(name, _values(tensor), weights)
                local(tensor).copy_(torch.from_numpy(values))
        if state.SCHEDULER_STEP in saved:
            done = int(saved[state.SCHEDULER_STEP])
            self.scheduler = optimizer.build_scheduler(self.optimizer, self.recipe.schedule, done)

    def export(self, folder: Path) -> None:
        self.model.save_pretrained(folder)

    def save(self, folder: Path, request: Save) -> Saving:
        if self.recipe.optimizer.kind != "sgd" and not self.optimizer.state:
            workarounds.make_state_before_reading(self._allocate_state)
        self.model.save_pretrained(folder, distributed_checkpoint=self.context.layout.world > 1)
        checkpoint.save_optimizer_distributed(self.model, self.optimizer, folder / OPTIMIZER)
        if self.context.rank == 0:
            torch.save(self.scheduler.state_dict(), folder / SCHEDULER)
        return Saving("transformers")

    def _allocate_state(self) -> None:
        for parameter in self.model.parameters():
            self.optimizer.state[parameter] = self._slots(parameter)

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        self.open(folder)
        checkpoint.load_optimizer_distributed(self.model, self.optimizer, folder / OPTIMIZER)
        optimizer.load_scheduler(self.scheduler, torch.load(folder / SCHEDULER, weights_only=False))


def choose_device(context: RankContext) -> None:
    """Transformers takes the kind of device from Torch's build, and its index from LOCAL_RANK."""
    os.environ["LOCAL_RANK"] = str(context.device.index)
    if context.device.is_cpu and torch._C._get_accelerator().type != "cpu":
        unproven("Transformers' choice of a device, since a shim keeps a GPU build on the CPU")
        torch._C._get_accelerator = lambda *_: torch.device("cpu")


def build(context: RankContext, recipe: Recipe, published: Path) -> Trainer:
    return Trainer(context, recipe, published)


def warm_up(families: list[str]) -> None:
    """Import these families' modules. A progress bar would start a thread, so there is none."""
    transformers.logging.disable_progress_bar()
    for family in families:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]]
        get_checkpoint_conversion_mapping(family)  # its first call compiles a thousand patterns
