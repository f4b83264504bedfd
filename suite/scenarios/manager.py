"""The round trip that RL trainers depend on: step, save, step, load, and step again."""

from collections.abc import Iterator

from sameloss.common.spec.layout import Layout
from sameloss.common.spec.phase import Evaluate, Load, Phase, Save, Train
from sameloss.common.spec.recipe import Data, Model, Recipe, Schedule
from sameloss.common.spec.scenario import Identical, MatchesReferee, Scenario
from sameloss.suite.backend import Backend

TOKENIZER = (
    ("tokenizer.json", '{"model": {"type": "BPE", "vocab": {"\u0120the": 0, "\u4f60\u597d": 1}}}'),
    ("tokenizer_config.json", '{"eos_token": "<|endoftext|>", "model_max_length": 32}\n'),
    ("merges.txt", "\u0120 t\nh e\n"),
)
_STEP_AND_LOGITS = (Train(1), Evaluate())


def scenarios(backend: Backend) -> Iterator[Scenario]:
    """Yield the cases in bf16, and also in fp32 if the backend has no bf16 on CPU."""
    layout = Layout(dp=2, sharding=backend.full_sharding)
    for precision in ("bf16",) if "bf16" in backend.cpu_precisions else ("bf16", "fp32"):
        recipe = Recipe(
            Model("qwen2", layers=1, queries_per_key=2, length=32),
            Data(samples=8, batch=4, micro_batch=2),  # 2 x 32 tokens on each rank
            schedule=Schedule("step", rate=1e-4, after=1, factor=0.9),
            precision=precision,
        )
        actions = (Train(1), Save(extra=TOKENIZER), *_STEP_AND_LOGITS)
        live = Phase(layout, recipe, (*actions, Load(), *_STEP_AND_LOGITS))
        first = Phase(layout, recipe, actions)
        second = Phase(layout, recipe, (Load(), *_STEP_AND_LOGITS), after=first)
        refereed = Phase(layout, recipe.without_dropout(), actions)
        yield Scenario(f"{precision}_live_objects", (Identical(live, live),))
        yield Scenario(
            f"{precision}_new_processes", (Identical(second, first), MatchesReferee(refereed))
        )
