"""The twenty bugs of README.md: how to run each, and what a right verdict should name."""

from dataclasses import dataclass

FOLDER = "tests/trainers/parallel_bugs"


@dataclass(frozen=True)
class Bug:
    """Its commands run in the checkout. Each also takes `--seed N`, `--steps N` and `--bf16`."""

    id: str
    framework: str
    layout: str
    seen_in: str  # start, batch, output, gradient (before clipping), clipped gradient or update
    names: tuple[str, ...] = ("*",)  # patterns of the reference's names; any match will do
    model: str = "plain"
    step: int = 1

    @property
    def reference(self):
        return self._command("one")

    @property
    def twin(self):
        """The same layout with no mistake."""
        return self._command(self.layout)

    @property
    def port(self):
        return [*self.twin, "--bug", self.id]

    @property
    def options(self):
        """Those of `sameloss check`. `--same-start` is not needed, and would mend a bad start."""
        return ["--cpu-bridge"] if self.framework == "paddle" else []

    def _command(self, layout):
        return ["python", f"{FOLDER}/{self.framework}_train.py", layout, "--model", self.model]


LINEAR_LAYERS = ("*.attention.*", "*.mlp.*", "head.weight")

# fmt: off
BUGS = [
    Bug("moved-model", "torch", "ddp", "gradient", step=2),
    Bug("sampler-seeds", "paddle", "data", "batch"),
    Bug("mean-of-means", "paddle", "data", "gradient"),
    Bug("untied-head", "torch", "fsdp", "gradient", ("embed.weight", "head.weight"), "tied"),
    Bug("stale-weights", "torch", "zero", "update", LINEAR_LAYERS),
    Bug("unreduced-shards", "paddle", "sharding", "gradient"),
    Bug("row-bias", "paddle", "tensor", "output", ("blocks.0.mlp.down",)),
    Bug("fused-halves", "torch", "dtensor", "output", ("blocks.0.mlp.down",), "fused"),
    Bug("reduced-copy", "torch", "tensor-by-hand", "gradient", ("norm.*",)),
    Bug("unsummed-norms", "paddle", "sequence", "gradient", ("*norm.*",)),
    Bug("unsummed-tie", "paddle", "pipeline", "gradient", ("embed.weight", "head.weight"), "tied"),
    Bug("layer-offset", "paddle", "pipeline", "start", ("blocks.1.*",)),
    Bug("rescaled-sum", "torch", "pipeline", "gradient"),
    Bug("local-positions", "torch", "context", "output", ("blocks.0.attention.out",)),
    Bug("context-scale", "torch", "context", "gradient"),
    Bug("expert-scale", "torch", "experts-all-to-all", "gradient", ("*.experts.*",), "experts"),
    Bug("partial-router", "torch", "experts-all-reduce", "gradient", ("blocks.1.mlp.router.*",),
        "experts"),
    Bug("stage-clip", "torch", "pipeline", "clipped gradient"),
    Bug("replicas-in-norm", "paddle", "tensor", "clipped gradient"),
    Bug("bf16-reduction", "torch", "fsdp", "gradient"),
]
# fmt: on
