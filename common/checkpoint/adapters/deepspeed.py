"""Joins what DeepSpeed's `engine.save_checkpoint` writes, in ZeRO's stages 0 to 3."""

import re
from collections import defaultdict
from pathlib import Path

from sameloss.common.checkpoint.adapters import zero
from sameloss.common.checkpoint.adapters.entries import below, by_key, drop, has, shapes, sizes
from sameloss.common.checkpoint.adapters.rank_files import MODEL, OPTIMIZER, RankFiles
from sameloss.common.checkpoint.adapters.replicas import Replicas
from sameloss.common.checkpoint.adapters.zero_optimizer import SAVED, Partitions
from sameloss.common.checkpoint.formats.contents import Contents, StoredTensor
from sameloss.common.errors import CheckpointError
from sameloss.common.state.wrappers import LAYER_WRAPPERS
from sameloss.common.wording import abridged

FILE = re.compile(r"((bf16_)?zero_pp_rank_\d+_)?mp_rank_\d+_(model|optim)_states\.pt")
WRAPPER = re.compile(rf"(?<![^.])({'|'.join(LAYER_WRAPPERS)})\.")


def join(files: RankFiles) -> None:
    folders: dict[Path, dict[str, Contents]] = defaultdict(dict)
    for path, part in files.parts.items():
        if FILE.fullmatch(path.name):
            folders[path.parent][path.name] = part
    for folder, parts in folders.items():
        files.writer = "DeepSpeed"
        _Save(files, folder, parts).join()


class _Save:
    """The files of one tag."""

    def __init__(self, files: RankFiles, folder: Path, parts: dict[str, Contents]) -> None:
        self.files, self.folder, self.parts, self.replicas = files, folder, parts, Replicas()
        is_stage_3 = any(
            (name.startswith("zero") and "_model_" in name) or has(part, f"{SAVED}fp32_flat_groups")
            for name, part in parts.items()
        )
        self.model_name = "zero_pp_rank_{0}_" if is_stage_3 else ""
        self.model_name += "mp_rank_{1:02}_model_states.pt"
        self.main = self._file(self.model_name.format(0, 0))
        slices = range(sizes([self.main.values.get("mp_world_size", 1)])[0])
        self.optimizers = [self._optimizer_files(each) for each in slices]
        self.models = [
            self._ranks(self.model_name, len(optimizers) or 1, each)
            for each, optimizers in zip(slices, self.optimizers, strict=True)
        ]

    def join(self) -> None:
        if reason := self._obstacle():
            self.files.leave(f"The files in {self.folder} are not joined: {reason}.")
            return
        (models,), (optimizers,) = self.models, self.optimizers
        if stale := [name for name in self.parts if self.folder / name not in models | optimizers]:
            self.main.notes.append(
                f"Not joined, since another save left it: {abridged(stale)} in {self.folder}."
            )
        if optimizers:
            self._join_zero(models, optimizers)
        else:
            self.files.whole(self.folder, MODEL).add(below(self.main, "module."))
            self._join_stage_0()
        for part in models.values():
            drop(part, "module.", "frozen_param_fragments.")
        self.replicas.report(self.files)

    def _file(self, name: str) -> Contents:
        if name not in self.parts:
            raise CheckpointError(f"{self.folder / name} is missing: the save is unfinished")
        return self.parts[name]

    def _ranks(self, pattern: str, count: int, model_rank: int) -> dict[Path, Contents]:
        names = (pattern.format(rank, model_rank) for rank in range(count))
        return {self.folder / name: self._file(name) for name in names}

    def _optimizer_files(self, model_rank: int) -> dict[Path, Contents]:
        """The first of them says how many there are."""
        names = [name for name in self.parts if "_optim_" in name]
        self._file(self.model_name.format(0, model_rank))
        if not (names or has(self.main, "param_shapes.")):
            return {}
        said = self.main.values.get("ds_config.bf16.enabled") is True
        kinds = {name.startswith("bf16_") for name in names}
        is_bf16 = kinds.pop() if len(kinds) == 1 else said
        pattern = ("bf16_" if is_bf16 else "") + "zero_pp_rank_{0}_mp_rank_{1:02}_optim_states.pt"
        key = f"{SAVED}partition_count"
        count = self._file(pattern.format(0, model_rank)).values.get(key)
        most = max(sizes(count if isinstance(count, list) else [count]))
        ranks = self._ranks(pattern, most or 1, model_rank)
        if other := next((p for p, part in ranks.items() if part.values.get(key) != count), None):
            raise CheckpointError(f"{other} is from a save on another number of ranks")
        return ranks

    def _obstacle(self) -> str | None:
        values = self.main.values
        if "module" in values:
            return "the files of a pipeline do not name their layers' parameters as the model does"
        if len(self.models) != 1:
            return "they do not say how the tensors are split for model parallelism"
        if values.get("num_experts") or has(self.main, "ds_autoep_layers."):
            return "DeepSpeed splits the experts of a mixture in a way of their own"
        if values.get("ds_config.zero_optimization.offload_optimizer.device") == "nvme":
            return "the partitions were offloaded to NVMe, in files that have no names or shapes"
        if any(self.optimizers) and not has(self.main, "param_shapes.0."):
            return "they do not list the parameters of each group"
        if self.model_name.startswith("zero") and not any(self.optimizers):
            return "stage 3 saves the weights only with an optimizer"
        return None

    def _join_zero(self, models: dict[Path, Contents], optimizers: dict[Path, Contents]) -> None:
        groups = [shapes(each) for each in by_key(below(self.main, "param_shapes.")).values()]
        saved = below(self.main, "module.")
        partitions = Partitions(optimizers, groups, lambda name: _key(name, saved))
        masters, state = partitions.take_masters(), partitions.take_state(self.replicas)
        if state is None:
            self.files.leave(
                f"The optimizer's state in {self.folder} is not joined: it is not one number for "
                "each weight, as in a quantized optimizer.",
                is_optimizer=True,
            )
        optimizer = self.files.whole(self.folder, OPTIMIZER)
        optimizer.add(state or Contents())
        frozen = self._frozen(models) if partitions.is_stage_3 else {}
        weights = {_key(name, saved): each for name, each in frozen.items()}
        for name, master in masters.items():
            half = None if partitions.is_stage_3 else saved.tensors.get(name)
            if half and half.shape != master.shape:
                raise CheckpointError(f"{next(iter(models))} has two shapes for {name}")
            if half and half.dtype != master.dtype:
                weights[name], optimizer.tensors[f"state.{name}.master"] = half, master
            else:
                weights[name] = master
        self._add_model(models, weights)

    def _frozen(self, models: dict[Path, Contents]) -> dict[str, StoredTensor]:
        """Stage 3 keeps their runs in the model's files."""
        found = {}
        for name, shape in shapes(below(self.main, "frozen_param_shapes.")).items():
            runs = [part.tensors[f"frozen_param_fragments.{name}"] for part in models.values()]
            if not (placed := zero.by_parameter({name: shape}, [each.size for each in runs])):
                raise CheckpointError(f"the parts of {name} in {self.folder} do not fit its shape")
            found[name] = placed[name].cut_from(runs)
        return found

    def _add_model(self, models: dict[Path, Contents], weights: dict[str, StoredTensor]) -> None:
        """Add the tied names, and the buffers, of which stage 3 has a copy on each rank."""
        copies = {path: below(part, "module.") for path, part in models.items()}
        saved, left_out = next(iter(copies.values())), set()
        order = dict.fromkeys(saved.tensors)
        for alias, name in below(self.main, "shared_params.").values.items():
            alias, name = _key(alias, saved), _key(str(name), saved)
            if name in weights:
                weights.setdefault(alias, weights[name])
            elif name not in saved.tensors:  # `exclude_frozen_parameters` misses its other names
                left_out.add(alias)
        for each in copies.values():
            each.tensors = {
                n: t for n, t in each.tensors.items() if n not in weights and n not in left_out
            }
        model = self.replicas.shared(copies)
        tensors = model.tensors | weights
        model.tensors = {name: tensors[name] for name in (*order, *tensors) if name in tensors}
        self.files.whole(self.folder, MODEL).add(model)
        self.replicas.value_of(
            "global_steps",
            [(path, part.values.get("global_steps")) for path, part in models.items()],
        )

    def _join_stage_0(self) -> None:
        """Nothing is split, and the optimizer knows its parameters only by their numbers."""
        saved = below(self.main, "optimizer.")
        if has(saved, "fp32_groups_flat."):
            self.files.leave(
                f"The optimizer's state in {self.folder} is not joined: without ZeRO, the file "
                "does not say which parameters are in its flat groups.",
                is_optimizer=True,
            )
            return
        inner = SAVED if has(saved, SAVED) else ""
        optimizer = below(saved, inner)
        for place, master in below(saved, "fp32_groups.").tensors.items():
            group, _, index = place.partition(".")
            number = sizes(optimizer.values[f"param_groups.{group}.params"])[int(index)]
            optimizer.tensors[f"state.{number}.master"] = master
        self.files.whole(self.folder, OPTIMIZER).add(optimizer)
        drop(self.main, f"optimizer.{inner}", "optimizer.fp32_groups.")


def _key(name: str, saved: Contents) -> str:
    """A parameter's key in the `state_dict`, from which some wrappers remove their own name."""
    bare = WRAPPER.sub("", name)
    return bare if name not in saved.tensors and bare in saved.tensors else name
