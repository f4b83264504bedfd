"""The PaddlePaddle trainer that the loop drives: training, with its checkpoints."""

from pathlib import Path

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.spec.phase import Save
from sameloss.common.spec.recipe import Recipe
from sameloss.paddle_cases.backend.training import checkpoint
from sameloss.paddle_cases.backend.training.auto_parallel.trainer import AutoTrainer
from sameloss.paddle_cases.backend.training.steps import Training
from sameloss.suite.backend.context import RankContext
from sameloss.suite.backend.trainer import Saving


class Trainer(Training):
    def save(self, folder: Path, request: Save) -> Saving:
        return checkpoint.save(self, folder, request)

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        checkpoint.load(self, folder, manifest, weights_only)


def build(context: RankContext, recipe: Recipe, random_seed: int) -> Trainer | AutoTrainer:
    kind = AutoTrainer if context.layout.auto else Trainer
    return kind(context, recipe, random_seed)
