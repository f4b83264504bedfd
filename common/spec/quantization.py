"""Which comparisons within a bound are possible under float8 or 8-bit state.

Quantization is discontinuous. A difference of one ulp can move a value to the next code, which is
several percent away. So a bound exists only between runs that quantize the very same values.
"""

from sameloss.common.errors import require
from sameloss.common.spec.phase import Convert, Load, Phase, Train
from sameloss.common.spec.recipe import Recipe

ONE_STEP = ((Load(), Train(1)), (Convert(), Load(), Train(1)))


def require_none(*recipes: Recipe) -> None:
    """Refuse recipes that the referee cannot train."""
    require(
        not any(recipe.is_quantized for recipe in recipes),
        "the referee has no bounds for float8 or 8-bit state: compare two runs with Identical",
    )


def require_close_is_possible(actual: Phase, expected: Phase) -> None:
    """Refuse to compare quantized runs within a bound, except for the first step after a load.

    That step starts from the saver's own weights. If each micro-batch is the same too, both runs
    get the same float8 values, and only the sums that follow them are rounded differently.
    """
    recipes = {phase.recipe for phase in (*actual.chain, *expected.chain)}
    if not any(recipe.is_quantized for recipe in recipes):
        return
    require(
        all(recipe.optimizer.state_bits == 32 for recipe in recipes),
        "Close has no bounds for 8-bit state: compare two runs with Identical",
    )
    require(
        len(recipes) == 1 and actual.after == expected and actual.actions in ONE_STEP,
        "under float8, Close takes only Load() and Train(1) after the run to match, in its recipe",
    )
    data, layouts = actual.recipe.data, (actual.layout, expected.layout)
    counts = [data.micro_batches(layout.dp) for layout in layouts]
    # The loss is divided by the count, and only a power of two leaves every code as it is.
    require(
        counts[0] * layouts[0].dp == counts[1] * layouts[1].dp
        and all(count.bit_count() == 1 for count in counts),
        "under float8, Close needs the same micro-batches in both layouts, and a power of two "
        "of them on each replica",
    )
