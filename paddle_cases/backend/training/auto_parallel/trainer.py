"""The auto-parallel trainer that the loop drives: training, with its flex checkpoints.

Their keys and their files of each rank's state are those of our fleet trainer, so each of the two
loads what the other saved.
"""

from pathlib import Path

import paddle.distributed as dist
from paddle import Tensor

from sameloss.common.checkpoint.manifest import Manifest
from sameloss.common.errors import require
from sameloss.common.spec.phase import Save
from sameloss.paddle_cases.backend import device
from sameloss.paddle_cases.backend.training import rank_state
from sameloss.paddle_cases.backend.training.auto_parallel import workarounds
from sameloss.paddle_cases.backend.training.auto_parallel.steps import AutoTraining
from sameloss.paddle_cases.backend.training.workarounds import joining_flat_shards
from sameloss.suite.backend.trainer import Saving


class AutoTrainer(AutoTraining):
    def save(self, folder: Path, request: Save) -> Saving:
        if self.is_fresh and self.recipe.has_optimizer_state:
            workarounds.make_state_before_it_is_read(self.allocate_state)
        dist.save_state_dict(self.parameters | self._optimizer_state(), str(folder))
        rank_state.save(folder, self.context, scheduler=self.scheduler.state_dict())
        return Saving("flex")

    def load(self, folder: Path, manifest: Manifest, weights_only: bool) -> None:
        require(
            manifest.kind == "flex", f"only {manifest.layout} can load this: save it as reshardable"
        )
        state = self.parameters | ({} if weights_only else self._optimizer_state())
        with joining_flat_shards(folder):
            dist.load_state_dict(
                workarounds.loadable(state, self.context.layout.world), str(folder)
            )
        if weights_only:
            return
        self.is_fresh, saved = False, manifest.recipe
        if saved.optimizer.betas != self.recipe.optimizer.betas:
            self.local_shards.change_betas(self.inner, saved.optimizer.betas)
        own = rank_state.load(folder, self.context, manifest)
        if saved.schedule == self.recipe.schedule:
            self.scheduler.set_state_dict(own["scheduler"])
        if "rng" in own:
            device.set_generator_state(self.context, own["rng"][0])

    def _optimizer_state(self) -> dict[str, Tensor]:
        """The optimizer's distributed tensors, under names that no layout changes.

        A key such as `linear_0.w_0_moment1_0` becomes `blocks.0.qkv.weight.moment1_0`.
        """
        if not self.recipe.has_optimizer_state:
            return {}
        tensors = self.optimizer.state_dict()
        return {
            f"{name}.{key.removeprefix(f'{parameter.name}_')}": tensor
            for name, parameter in self.parameters.items()
            for key, tensor in tensors.items()
            if key.startswith(f"{parameter.name}_")
        }
