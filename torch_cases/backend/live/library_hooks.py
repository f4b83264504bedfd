"""Hooks for the libraries whose backward passes or updates go round Torch's usual functions."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from sameloss.suite.live.patching import Outermost, report_passes
from sameloss.suite.live.protocol import Listener

STAGES = "torch.distributed.pipelining.stage"
SHAPE_INFERENCE = ("_forward_metadata_inference", "_backward_metadata_inference")
INFERENCE_DEPTH = 12  # the most frames between those and a hook


class Libraries:
    """Hooks each library once the trainer has imported it. It never imports one."""

    def __init__(
        self,
        listener: Callable[[], Listener],
        patch: Outermost,
        one_update: Callable[[Any], AbstractContextManager[None]],
    ) -> None:
        self._listener, self._patch, self._one_update = listener, patch, one_update
        self._awaited: dict[str, Callable[[Any], None]] = {
            STAGES: self._split_backward,
            "megatron.core.pipeline_parallel.schedules": self._megatron_backward,
            "megatron.core.optimizer.optimizer": lambda m: self._steps(m.MegatronOptimizer),
            "deepspeed.runtime.base_optimizer": lambda m: self._steps(m.DeepSpeedOptimizer),
        }

    def hook_imported(self) -> None:
        for name in list(self._awaited):
            if module := sys.modules.get(name):  # noqa: TID251
                self._awaited.pop(name)(module)

    def is_inferring_shapes(self) -> bool:
        """Whether a pipeline's stage is run on made-up values, before its first step."""
        frame: Any = None if STAGES in self._awaited else sys._getframe()
        for _ in range(INFERENCE_DEPTH):
            if (frame := frame and frame.f_back) and frame.f_code.co_name in SHAPE_INFERENCE:
                return bool(frame.f_globals.get("__name__") == STAGES)
        return False

    def _split_backward(self, stages: Any) -> None:
        """Zero-bubble schedules take the inputs' gradients first, and the weights' later."""

        def loss(outputs: Any, gradients: Any, *_: Any, **__: Any) -> Any:
            return outputs[0] if gradients is None else None

        report_passes(stages, "stage_backward_input", self._listener, self._patch, loss)
        report_passes(
            stages, "stage_backward_weight", self._listener, self._patch, lambda *_, **__: None
        )

    def _megatron_backward(self, schedules: Any) -> None:
        """With `deallocate_pipeline_outputs`, it frees even a loss, and calls Torch's engine."""
        deallocate = schedules.deallocate_output_tensor

        @functools.wraps(deallocate)
        def keep_a_loss(output: Any, *args: Any, **kwargs: Any) -> Any:
            if hasattr(output, "numel") and output.numel() == 1:
                vars(output).setdefault("_sameloss_value", output.detach())
            return deallocate(output, *args, **kwargs)

        def loss(output: Any, gradient: Any) -> Any:
            return vars(output).get("_sameloss_value", output) if gradient is None else None

        schedules.deallocate_output_tensor = keep_a_loss
        report_passes(schedules, "custom_backward", self._listener, self._patch, loss)

    def _steps(self, base: type) -> None:
        """Such a step runs Torch's once for each group, and only then updates the model."""
        for kind in set(_family(base)):
            if "step" in vars(kind):
                kind.step = self._as_one_update(kind.step)

    def _as_one_update(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def step(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._one_update(wrapper):
                return original(wrapper, *args, **kwargs)

        return step


def _family(kind: Any) -> Iterator[Any]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)
