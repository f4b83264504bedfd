"""The PyTorch trainer that the loop drives: training, with its checkpoints."""

from pathlib import Path

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import Recipe
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Saving
from sameloss.torch_cases.backend.training import checkpoint
from sameloss.torch_cases.backend.training.steps import Training


class Trainer(Training):
    def save(self, folder: Path, request: Save) -> Saving:
        return checkpoint.save(self, folder, request)

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        checkpoint.load(self, folder, manifest, weights_only)


def build(context: RankContext, recipe: Recipe, random_seed: int) -> Trainer:
    return Trainer(context, recipe, random_seed)
