"""Joins the master weights and the optimizer's state in the `optim_states` files of ZeRO."""

from collections.abc import Callable, Mapping
from pathlib import Path

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.adapters import zero
from sameloss.common.checkpoint.adapters.entries import below, by_key, drop, has, sizes
from sameloss.common.checkpoint.adapters.replicas import Replicas
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.errors import CheckpointError

SAVED = "optimizer_state_dict."
BY_GROUP, BY_PARAMETER = f"{SAVED}single_partition_of_fp32_groups.", f"{SAVED}fp32_flat_groups."
# Where the inner optimizer's state is: in stages 1 and 2, in stage 3, and in the elastic form.
INNER = (f"{SAVED}base_optimizer_state.", f"{SAVED}{SAVED}")
STATES = (*(f"{each}state." for each in INNER), INNER[0])


class Partitions:
    """The ranks' files, in their order, and the shapes of each flat group's parameters.

    `key_of` gives the name under which the model saves a parameter.
    """

    def __init__(
        self,
        ranks: Mapping[Path, Contents],
        groups: list[dict[str, Shape]],
        key_of: Callable[[str], str],
    ) -> None:
        self.ranks, self.first, self._key_of = ranks, next(iter(ranks.values())), key_of
        self.is_stage_3 = f"{BY_PARAMETER}0" in self.first.tensors
        self._key = BY_PARAMETER if self.is_stage_3 else BY_GROUP
        self._flats = [self._partitions(number) for number in range(len(groups))]
        self._placed = [self._place(number, shapes) for number, shapes in enumerate(groups)]

    def take_masters(self) -> dict[str, StoredTensor]:
        for part in self.ranks.values():
            drop(part, self._key)
        return {
            name: placed.cut_from(flats)
            for flats, group in zip(self._flats, self._placed, strict=True)
            for name, placed in group.items()
        }

    def take_state(self, replicas: Replicas) -> Contents | None:
        """The state by each parameter's name. None if it is not one value for each weight."""
        prefix = next((each for each in STATES if has(self.first, f"{each}0.")), STATES[0])
        states = [by_key(below(part, prefix)) for part in self.ranks.values()]
        joined = self._settings(replicas)
        for number in range(len(self._placed)):
            own = [each.get(str(number), Contents()) for each in states]
            if not self._add_state(joined, number, own, replicas):
                return None
        for part in self.ranks.values():
            drop(part, *INNER)
        return joined

    def _partitions(self, number: int) -> list[StoredTensor]:
        found = []
        for path, part in self.ranks.items():
            if (flat := part.tensors.get(f"{self._key}{number}")) is None:
                raise CheckpointError(f"{path} lacks its partition of group {number}")
            found.append(flat)
        return found

    def _place(self, number: int, shapes: dict[str, Shape]) -> dict[str, zero.Placed]:
        lengths = [each.size for each in self._flats[number]]
        if self.is_stage_3:
            placed = zero.by_parameter(shapes, lengths)
        else:
            paddings = self.first.values.get(f"{SAVED}param_alignment_paddings.{number}")
            placed = zero.by_group(shapes, lengths, sizes(paddings or [0] * len(shapes)))
        if placed is None:
            raise CheckpointError(
                f"the partitions of group {number} in {next(iter(self.ranks)).parent} do not fit "
                "the model's parameters: the files are not from one save"
            )
        self._require_own_runs(number, placed)
        return {self._key_of(name): each for name, each in placed.items()}

    def _require_own_runs(self, number: int, placed: dict[str, zero.Placed]) -> None:
        """In stages 1 and 2 a rank lists its runs, so a file in another's place can be seen."""
        if self.first.values.get("ds_config.zero_optimization.round_robin_gradients"):
            return  # the list ignores that the parameters were put in another order
        files, key = list(self.ranks.items()), f"{SAVED}param_slice_mappings.{number}."
        if not has(self.first, key):
            return
        for name, (_, runs) in placed.items():
            for rank, start, length in runs:
                path, part = files[rank]
                listed = [part.values.get(f"{key}{name}.{each}") for each in ("start", "numel")]
                if listed != [start, length]:
                    raise CheckpointError(f"{path} does not hold rank {rank}'s part of {name}")

    def _settings(self, replicas: Replicas) -> Contents:
        """The groups' settings. Their `params` become names, since they number partitions."""
        key = f"{INNER[self.is_stage_3]}param_groups."
        copies = {path: below(part, key) for path, part in self.ranks.items()}
        joined = Contents()
        joined.add(replicas.shared(copies, "param_groups."), "param_groups.")
        for name, value in joined.values.items():
            if name.endswith(".params"):
                joined.values[name] = [each for n in sizes(value) for each in self._placed[n]]
        return joined

    def _add_state(
        self, joined: Contents, number: int, own: list[Contents], replicas: Replicas
    ) -> bool:
        slots = dict.fromkeys(s for each in own for s, t in each.tensors.items() if t.shape)
        flats = {}
        for slot in slots:
            if (found := self._slot(number, slot, own)) is None:
                return False
            flats[slot] = found
        counts = {
            path: Contents({n: t for n, t in each.tensors.items() if n not in slots}, each.values)
            for path, each in zip(self.ranks, own, strict=True)
        }
        shared = replicas.shared(counts, f"state.{number}.")
        # Some fused optimizers count the steps for a group, not for a parameter.
        step = joined.values.get(f"param_groups.{number}.step")
        step = self.first.values.get(f"{SAVED}base_optimizer_state_step", step)
        if step and "step" not in (*shared.tensors, *shared.values):
            shared.values["step"] = step
        for name, placed in self._placed[number].items():
            joined.add(shared, f"state.{name}.")
            for slot, partitions in flats.items():
                joined.tensors[f"state.{name}.{slot}"] = placed.cut_from(partitions)
        return True

    def _slot(self, number: int, slot: str, own: list[Contents]) -> list[StoredTensor] | None:
        """Each rank's partition of a slot, which may have the padding that the weights' lacks."""
        found = []
        for part, state, flat in zip(self.ranks.values(), own, self._flats[number], strict=True):
            paddings = part.values.get(f"{SAVED}group_paddings")
            padded = flat.size + (sizes(paddings)[number] if paddings else 0)
            tensor = state.tensors.get(slot)
            if not tensor or tensor.shape not in (flat.shape, (padded,)) or "int" in tensor.dtype:
                return None
            found.append(tensor)
        return found
