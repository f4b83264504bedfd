"""Canonical keys for training state. A key starts with its kind, as in `scheduler/step`."""

from collections.abc import Mapping

from sameloss.common.arrays import Array, Shape, Tensors
from sameloss.common.spec.recipe import Recipe
from sameloss.common.state.keys import Kind

_KINDS = {kind.value: kind for kind in Kind} | {"gradient": Kind.GRADIENTS}

SCHEDULER_STEP = "scheduler/step"
CONSUMED = "data/consumed"
SCALE = "scaler/scale"
GOOD_STEPS = "scaler/good_steps"


def parameter_key(name: str) -> str:
    return f"parameters/{name}"


def optimizer_key(name: str, slot: str) -> str:
    return f"optimizer/{name}/{slot}"


def gradient_key(name: str) -> str:
    return f"gradient/{name}"


def weights_in(tensors: Mapping[str, Array]) -> Tensors:
    """The parameters among some state, by their names."""
    keys = (key for key in tensors if kind_of(key) is Kind.PARAMETERS)
    return {key.partition("/")[2]: tensors[key] for key in keys}


def kind_of(key: str) -> Kind | None:
    """Tell which kind of state a key has. An output, such as `logits`, has none."""
    return _KINDS.get(key.partition("/")[0])


def display_name(key: str) -> str:
    """Word a key for a message: `optimizer/embed.weight/exp_avg` gives `embed.weight exp_avg`."""
    is_tensor = kind_of(key) in (Kind.PARAMETERS, Kind.OPTIMIZER, Kind.GRADIENTS)
    return (key.partition("/")[2] if is_tensor else key).replace("/", " ")


def tensor_shapes(recipe: Recipe) -> dict[str, Shape]:
    """Every parameter, buffer, average and piece of optimizer state that the recipe must have."""
    shapes = {}
    for name, parameter in (recipe.parameters | recipe.averages).items():
        shapes[parameter_key(name)] = parameter.shape
        for slot, shape in recipe.optimizer.slots(parameter).items():
            shapes[optimizer_key(name, slot)] = shape
    return shapes
