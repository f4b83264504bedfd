"""Phases and their actions. A phase is one launch of a framework with a layout and a recipe."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from sameloss.common.errors import require, require_choice, require_counts
from sameloss.common.spec.layout import Layout
from sameloss.common.spec.recipe import Recipe

MAX_STEPS = 1000  # Paddle keeps its step count as a power of beta, which underflows later on
KILL_MOMENTS = ("now", "shards", "manifest", "rename", "latest", "prune")
# The libraries that ranks can run on, each with its framework, and those that have models.
LIBRARIES = {"transformers": "torch", "torchao": "torch", "paddleformers": "paddle"}
WITH_MODELS = {"transformers", "paddleformers"}
DAMAGES = ("truncated", "missing", "flipped", "no_manifest", "dangling_latest")


@dataclass(frozen=True)
class Train:
    steps: int

    def __post_init__(self) -> None:
        require_counts(self, "steps")


@dataclass(frozen=True)
class Save:
    """Write a checkpoint in the framework's native format."""

    tag: str | None = None  # the checkpoint's name, `step-N` by default
    reshardable: bool = False  # use the framework's format that other layouts can load
    background: bool = False
    keep: int | None = None  # afterwards, delete all but this many of the newest checkpoints
    extra: tuple[tuple[str, str], ...] = ()  # the user's own files, as (name, text) pairs
    huggingface: bool = False  # export the weights alone, as safetensors under Transformers' names

    def __post_init__(self) -> None:
        object.__setattr__(self, "extra", tuple(dict(self.extra).items()))
        for name in (self.tag or "step", *dict(self.extra)):
            require(re.fullmatch(r"\w[\w. -]{0,99}", name), f"{name!r} is no plain file name")
        require(self.tag != "latest", "the tag 'latest' is taken: it points to the last checkpoint")
        require(
            not (self.huggingface and self.background), "an export is not made in the background"
        )
        if self.keep is not None:
            require_counts(self, "keep")


@dataclass(frozen=True)
class Convert:
    """Turn the latest checkpoint into a portable one, which becomes the latest."""


@dataclass(frozen=True)
class Load:
    """Load the latest whole checkpoint, or `tag`: a name, or a portable checkpoint's full path."""

    tag: str | None = None
    weights_only: bool = False


@dataclass(frozen=True)
class Evaluate:
    """Record the logits of a held-out batch."""


@dataclass(frozen=True)
class Generate:
    """Continue seeded prompts greedily up to the model's length, one prompt for each replica."""

    prompts: int = 2


@dataclass(frozen=True)
class Kill:
    """SIGKILL a rank now, or when the next save reaches the named stage."""

    at: str = "now"

    def __post_init__(self) -> None:
        require_choice("Kill.at", self.at, KILL_MOMENTS)


@dataclass(frozen=True)
class FillDisk:
    """The next save finds no space left."""


@dataclass(frozen=True)
class Damage:
    """Spoil a checkpoint on disk: the latest, or the one that `tag` names."""

    how: str
    tag: str | None = None

    def __post_init__(self) -> None:
        require_choice("Damage.how", self.how, DAMAGES)


@dataclass(frozen=True)
class Publish:
    """Make the tiny checkpoint of a library's model, and referee its training.

    No scenario asks for this. Each phase of such a model has a `publisher` that comes before it.
    """


@dataclass(frozen=True)
class Call:
    """Run `function(context, *arguments)` in every rank. An AssertionError fails the case.

    `function` is one at the top of a module, or its name as `module:function`. `needs` lists the
    modules and APIs, as dotted names, without which it is skipped. `kills` says that the function
    ends a rank by SIGKILL. The ranks import its module from `folder`, which is found if left out.
    With `unaided`, the one rank of a phase on CPU gets no process group, and so no CPU bridge.
    """

    function: str | Callable[..., object]
    arguments: tuple[str | int | float, ...] = ()
    needs: tuple[str, ...] = ()
    kills: bool = False
    unaided: bool = False
    folder: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        name, folder = _locate(self.function)
        needs = (self.needs,) if isinstance(vars(self)["needs"], str) else self.needs
        object.__setattr__(self, "function", name)
        object.__setattr__(self, "folder", str(self.folder or folder))
        object.__setattr__(self, "arguments", tuple(self.arguments))
        object.__setattr__(self, "needs", tuple(needs))
        for value in self.arguments:
            is_plain = isinstance(value, str | int | float)
            require(is_plain, f"Call.arguments takes only text and numbers, not {value!r}")


def _locate(function: str | Callable[..., object]) -> tuple[str, str]:
    """A function's name as `module:function`, and the folder that a rank needs on its path."""
    if isinstance(function, str):
        module, _, name = function.partition(":")
        require(module and name, f"{function!r} names no function: write module:function")
    else:
        module, name = (getattr(function, each, "<") for each in ("__module__", "__qualname__"))
        require("<" not in name, f"ranks cannot import {function!r}: define it at a module's top")
    if module == "__main__":
        script = Path(importlib.import_module(module).__file__ or "").absolute()
        return f"{script.stem}:{name}", str(script.parent)
    top = module.partition(".")[0]
    spec = None if top == "sameloss" else importlib.util.find_spec(top)
    if not spec or not (spec.has_location or spec.submodule_search_locations):
        return f"{module}:{name}", ""
    source, *_ = spec.submodule_search_locations or [str(spec.origin)]
    folder = Path(source).absolute().parent
    # A rank may have another interpreter, which must not see what is installed for this one.
    is_installed = re.search(r"/(site-packages|dist-packages|lib/python[\d.]+)$", str(folder))
    return f"{module}:{name}", "" if is_installed else str(folder)


Action = (
    Train | Save | Convert | Load | Evaluate | Generate | Kill | FillDisk | Damage | Call | Publish
)


@dataclass(frozen=True)
class Phase:
    """One launch of the ranks, from start to exit. Phases that are equal run only once.

    `watch` says what is recorded besides the losses. "state" records the state at each save, each
    load and the end. "steps" records state and gradients at every step. "losses" records nothing
    more, which suits large models.
    """

    layout: Layout
    recipe: Recipe
    actions: tuple[Action, ...]
    # The earlier phase whose checkpoints this one finds on disk.
    after: Phase | None = field(default=None, repr=False)
    framework: str | None = None  # None means the framework of the case
    watch: str = "state"

    def __post_init__(self) -> None:
        if isinstance(spelled := vars(self)["layout"], str):  # as in "2_2_1"
            object.__setattr__(self, "layout", Layout.parse(spelled))
        object.__setattr__(self, "actions", tuple(self.actions))
        require(self.actions, "a phase needs at least one action")
        for action in self.actions:
            require(isinstance(action, Action), f"{action!r} is no action, such as Train(3)")
        require_choice("Phase.watch", self.watch, ("losses", "state", "steps"))
        steps = sum(a.steps for phase in self.chain for a in phase.actions if isinstance(a, Train))
        require(steps <= MAX_STEPS, f"{steps} steps are over the limit of {MAX_STEPS}")
        if self.trains:
            _require_fit(self.layout, self.recipe)
        require(
            self.layout.sequence_parts == 1 or not self.has(Generate),
            f"layout {self.layout} cannot generate: a growing sequence does not split evenly",
        )

    @property
    def chain(self) -> tuple[Phase, ...]:
        """The phases that lead up to this one, and then this one."""
        return (*self.after.chain, self) if self.after else (self,)

    @property
    def publisher(self) -> Phase | None:
        """For a library's model, the phase that makes its first checkpoint and referees it."""
        if not (self.recipe.model.config and self.trains):
            return None
        whole_batches = replace(self.recipe.data, micro_batch=self.recipe.data.batch)
        recipe = replace(self.recipe, data=whole_batches)
        return Phase(Layout(), recipe, (Publish(),), framework="torch")

    @property
    def source(self) -> Phase | None:
        """The phase with whose folder of checkpoints this one starts."""
        return self.after or self.publisher

    @property
    def package(self) -> str:
        """What its ranks run on: its framework, or the library of that framework that it uses."""
        calls = (action for action in self.actions if isinstance(action, Call))
        used = {name.partition(".")[0] for call in calls for name in call.needs}
        if self.recipe.model.config:
            used |= WITH_MODELS
        elif self.recipe.is_quantized:
            used.add("torchao")
        own = (name for name in LIBRARIES if name in used and LIBRARIES[name] == self.framework)
        return next(own, str(self.framework))

    @property
    def trains(self) -> bool:
        return not all(isinstance(action, Call | Publish) for action in self.actions)

    @property
    def is_killed(self) -> bool:
        return self.has(Kill) or any(isinstance(a, Call) and a.kills for a in self.actions)

    @property
    def resumes(self) -> bool:
        """Whether it loads before it uses the model."""
        uses = (a for a in self.actions if isinstance(a, Train | Save | Load | Evaluate | Generate))
        return isinstance(next(uses, None), Load)

    def has(self, kind: type) -> bool:
        return any(isinstance(action, kind) for action in self.actions)

    @property
    def label(self) -> str:
        if self.has(Publish):
            return "the referee"
        layout = self.layout
        words = [self.framework, str(layout), "auto" if layout.auto else None, layout.sharding]
        words.append(layout.schedule if layout.schedule != "1f1b" else None)
        implementation = self.recipe.optimizer.implementation
        words.append(implementation if implementation != "default" else None)
        words.append(self.recipe.float8 and f"float8 {self.recipe.float8}")
        words.append("adamw8bit" if self.recipe.optimizer.state_bits == 8 else None)
        words.append("recomputing" if self.recipe.recompute else None)
        words.append("compiled" if self.recipe.compile else None)
        words.append("portable" if self.has(Convert) else "resumed" if self.resumes else None)
        return " ".join(word for word in words if word)


def _require_fit(layout: Layout, recipe: Recipe) -> None:
    model, data = recipe.model, recipe.data
    micro_batches = data.micro_batches(layout.dp)
    trained = [name.split(".") for name, row in recipe.parameters.items() if row.trains]
    trained_blocks = {path[1] for path in trained if path[0] == "blocks"}
    for holds, reason in (
        (model.key_heads % layout.tp == 0, f"TP does not divide {model.key_heads} key heads"),
        (
            layout.fills_every_tp_rank(model.vocabulary),
            f"a vocabulary of {model.vocabulary} leaves a TP rank without tokens",
        ),
        (model.layers >= layout.pp, f"{model.layers} layers cannot fill {layout.pp} stages"),
        (
            data.batch % (layout.dp * micro_batches) == 0,
            f"a batch of {data.batch} does not split into equal micro-batches over DP",
        ),
        (micro_batches >= layout.pp, f"{micro_batches} micro-batches cannot fill the stages"),
        (
            layout.ep == 1 or recipe.has_experts or model.config,
            f"the family {model.family} has no experts to split",
        ),
        (
            model.experts % layout.expert_parts == 0,
            f"the {model.experts} experts do not split into {layout.expert_parts} equal parts",
        ),
        (
            model.length % layout.sequence_parts == 0,
            f"a length of {model.length} does not split into {layout.sequence_parts} equal parts",
        ),
        (
            layout.pp == 1 or len(trained_blocks) == model.layers or model.config,
            "in a pipeline, each block needs a parameter that is trained",
        ),
    ):
        require(holds, f"layout {layout} cannot train this recipe: {reason}")
