"""Canonical keys for training state. A key starts with its kind, as in `scheduler/step`."""

from sameloss.common.arrays import Shape
from sameloss.common.spec.recipe import Recipe

KINDS = ("parameters", "optimizer", "scheduler", "rng", "data", "scaler")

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


def kind_of(key: str) -> str:
    return key.partition("/")[0]


def display_name(key: str) -> str:
    """Word a key for a message: `optimizer/embed.weight/exp_avg` gives `embed.weight exp_avg`."""
    kind, *rest = key.split("/")
    return " ".join(rest if kind in ("parameters", "optimizer", "gradient") else [kind, *rest])


def tensor_shapes(recipe: Recipe) -> dict[str, Shape]:
    """Every parameter, buffer, average and piece of optimizer state that the recipe must have."""
    shapes = {}
    for name, parameter in (recipe.parameters | recipe.averages).items():
        shapes[parameter_key(name)] = parameter.shape
        for slot, shape in recipe.optimizer.slots(parameter).items():
            shapes[optimizer_key(name, slot)] = shape
    return shapes
