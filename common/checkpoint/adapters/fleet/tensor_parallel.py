"""Joins the TP ranks' pieces, and asks for the splits that nothing tells."""

import json
import re
from dataclasses import replace
from itertools import count

from sameloss.common.checkpoint.adapters.fleet import splits
from sameloss.common.checkpoint.adapters.fleet.pieces import Job, Parameter, is_scalar, joined
from sameloss.common.checkpoint.formats import slicing
from sameloss.common.checkpoint.mapping.storage import TABLE, WHOLE, Split
from sameloss.common.wording import abridged

MAX_LINES = 40


def joined_stages(job: Job, stages: list[list[dict[str, Parameter]]]) -> list[list[Parameter]]:
    """Each stage is given as its TP ranks' parameters."""
    if len(stages[0]) == 1:
        return [list(ranks[0].values()) for ranks in stages]
    matched = [_matched(job, ranks) for ranks in stages]
    found, unknown = [], []
    for stage, ways in zip(matched, splits.decide(job, matched), strict=True):
        pairs = list(zip(stage, ways, strict=True))
        found.append([whole for pieces, way in pairs if way and (whole := _join(job, pieces, way))])
        asked = {pieces[0].own for pieces, way in pairs if not way}
        for pieces, way in pairs:
            if not way and splits.follows_matrix(pieces[0]) not in asked:
                unknown.append(pieces[0])
    if unknown:
        job.unjoined.append(_question(job, unknown, len(stages[0])))
    return found


def _matched(job: Job, ranks: list[dict[str, Parameter]]) -> list[splits.Pieces]:
    found: list[splits.Pieces] = []
    for name in {name: None for rank in ranks for name in rank}:
        if all(name in rank for rank in ranks):
            found.append([rank[name] for rank in ranks])
        else:
            job.leave(name, "only some of the TP ranks have it")
    return found


def _join(job: Job, pieces: splits.Pieces, way: Split | str) -> Parameter | None:
    whole = replace(pieces[0], slots={})
    if isinstance(way, Split) and (misfit := _misfit(pieces, way)):
        job.leave(whole.names[0], misfit)
        return None
    for slot in {slot: None for each in pieces for slot in each.slots}:
        parts = [each.slots[slot] for each in pieces if slot in each.slots]
        if len(parts) < len(pieces):
            (job.leave_state if slot else job.leave)(
                whole.label(slot), "only some of the TP ranks have it"
            )
        elif not isinstance(way, Split) or is_scalar(slot):
            whole.slots[slot] = job.one_of(whole.label(slot), parts)
        else:
            whole.slots[slot] = joined(
                parts, slicing.interleaved([each.tensor for each in parts], *way)
            )
    return whole


def _misfit(pieces: splits.Pieces, split: Split) -> str | None:
    axis = split.axis
    if any(axis >= len(each.shape) for each in pieces):
        return f"its pieces have no axis {axis}, which the mapping gives"
    if len({each.shape[:axis] + each.shape[axis + 1 :] for each in pieces}) > 1:
        return f"its pieces differ in another axis than {axis}"
    if any(
        each.shape[axis] * share % sum(split.blocks) for each in pieces for share in split.blocks
    ):
        return "its pieces cannot be cut into the blocks that the mapping gives"
    return None


def _question(job: Job, unknown: list[Parameter], ranks: int) -> str:
    patterns = list({_pattern(each.names[0]): None for each in unknown})
    lines = ", ".join(f"{json.dumps(each)} = ?" for each in patterns[:MAX_LINES])
    shown = [f"{each.names[0]} (pieces of {list(each.shape)})" for each in unknown]
    return (
        f"The files in {job.folder} do not say how {ranks} TP ranks split {abridged(shown, 3)}. "
        f"Put `{lines}` under [{TABLE}.split] in the file of --mapping, one on each line. For each "
        f'?, write the axis, "{WHOLE}", or {{ axis = 1, blocks = 2 }} for a fused gate and up.'
    )


def _pattern(name: str) -> str:
    """Put placeholders for the numbers of layers. The last number may tell two kinds apart."""
    keys = (f"{{n{each or ''}}}" for each in count())
    return re.sub(r"(?<![^.])\d+(?=\.[^.]+\.)", lambda _: next(keys), name)
