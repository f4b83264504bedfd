"""Says which parameter each piece of an optimizer's state belongs to, where the files tell."""

from collections import Counter, defaultdict
from collections.abc import Collection

from sameloss.common.arrays import Shape
from sameloss.common.checkpoint.conversion.candidates import Candidate, unwrapped
from sameloss.common.checkpoint.conversion.containers import beginnings
from sameloss.common.checkpoint.conversion.optimizers import OptimizerError, SavedOptimizer
from sameloss.common.checkpoint.conversion.saved_model import COUNTS, SavedModel
from sameloss.common.checkpoint.formats.contents import Contents
from sameloss.common.wording import abridged

Owners = dict[str, str]  # the model's name for each name or number of the optimizer's


def fits(optimizer: SavedOptimizer, model: Candidate, contents: Contents) -> bool:
    """Whether the optimizer may be that of this model."""
    if not optimizer.is_numbered:
        return by_names(optimizer.entries, model, contents) is not None
    own = Counter(contents.tensors[name].shape for name in model.entries.values())
    return Counter(_shapes(optimizer, contents).values()) <= own


def by_names(names: Collection[str], model: Candidate, contents: Contents) -> Owners | None:
    """The optimizer has Paddle's names, or the model's, perhaps after another prefix."""
    paddles = {contents.paddle_names.get(e): name for name, e in reversed(model.entries.items())}
    if all(name in paddles for name in names):
        return {name: paddles[name] for name in names}
    plain = dict(zip(names, unwrapped(names), strict=True))
    if all(name in model.entries for name in plain.values()):
        return plain
    first, found = next(iter(plain.values())), []
    for dropped in beginnings(first):
        end = first.removeprefix(dropped)
        for added in (n.removesuffix(end) for n in model.entries if f".{n}".endswith(f".{end}")):
            if all(
                name.startswith(dropped) and added + name.removeprefix(dropped) in model.entries
                for name in plain.values()
            ):
                found.append({k: added + name.removeprefix(dropped) for k, name in plain.items()})
    return found[0] if found and found.count(found[0]) == len(found) else None


def by_mapping(optimizer: SavedOptimizer, model: SavedModel, given: Collection[str]) -> Owners:
    """The mapping lists the parameters in the optimizer's order."""
    numbers = optimizer.listed("params") or list(optimizer.entries)
    if len(given) != len(numbers):
        raise OptimizerError(
            f"{optimizer.label} has {len(numbers):,} parameters, and the mapping's owners are "
            f"{len(given):,}"
        )
    if strangers := [name for name in given if name not in model.weights]:
        raise OptimizerError(f"the model lacks {abridged(strangers)} of the mapping's owners")
    return dict(zip(numbers, given, strict=True))


def by_shapes(optimizer: SavedOptimizer, model: SavedModel, contents: Contents) -> Owners | None:
    """A shape that only one weight has is proof. The order of the numbers is none."""
    having = defaultdict(list)
    for name in model.untied:
        having[model.weights[name].shape].append(name)
    shapes = _shapes(optimizer, contents)
    numbers = {*optimizer.entries, *optimizer.listed("params")}
    if shapes.keys() == numbers and all(len(having[shape]) == 1 for shape in shapes.values()):
        return {number: having[shape][0] for number, shape in shapes.items()}
    return None


def _shapes(optimizer: SavedOptimizer, contents: Contents) -> dict[str, Shape]:
    return {
        owner: contents.tensors[name].shape
        for owner, entries in optimizer.entries.items()
        for slot, name in entries.items()
        if slot not in COUNTS and name in contents.tensors
    }
