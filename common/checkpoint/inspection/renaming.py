"""Pairs names that differ only by a prefix, or by what a wrapper put into them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from sameloss.common.state.wrappers import LAYER_WRAPPERS, MODEL_WRAPPERS

# In a file, a model's names may come after a key of any length.
WRAPPER = re.compile(rf"(?<![^./])({'|'.join(MODEL_WRAPPERS + LAYER_WRAPPERS)})\.")
MAX_PREFIX = 4  # in parts between dots
MAX_ALIKE = 8  # an ending that more names have, such as `weight`, pairs nothing


def pair_up(old: Collection[str], new: Collection[str]) -> dict[str, tuple[str, str]]:
    """For each old name that has a partner: the new name, and how the two differ."""
    pairs, free = {}, set(new)
    bare = {WRAPPER.sub("", name): name for name in new}
    for name in old:
        if (other := bare.get(WRAPPER.sub("", name))) and other in free:
            free.remove(other)
            parts = ({m[0] for m in WRAPPER.finditer(each)} for each in (name, other))
            pairs[name] = other, _wording(*("".join(sorted(each)) for each in parts))
    left = [name for name in old if name not in pairs]
    if prefixes := _likeliest(left, sorted(free)):
        for name in left:
            other = prefixes[1] + name.removeprefix(prefixes[0])
            if name.startswith(prefixes[0]) and other in free:
                pairs[name] = other, _wording(*prefixes)
    return pairs


def _likeliest(old: list[str], new: list[str]) -> tuple[str, str] | None:
    """The change of prefix that pairs the most names. A layer's number is no prefix."""
    prefixes = defaultdict(list)
    for name in new:
        for prefix, rest in _splits(name):
            prefixes[rest].append(prefix)
    votes = Counter(
        (prefix, other)
        for name in old
        for prefix, rest in _splits(name)
        if len(prefixes.get(rest, ())) <= MAX_ALIKE
        for other in prefixes.get(rest, ())
    )
    best = max(votes, key=lambda each: (votes[each], -len("".join(each))), default=None)
    # With a prefix on each side, one name alone may be any other layer's weight.
    return best if best and (votes[best] > 2 or not all(best)) else None


def _splits(name: str) -> Iterator[tuple[str, str]]:
    cuts = [0, *(match.end() for match in re.finditer(r"[./]", name))][: MAX_PREFIX + 1]
    return ((name[:at], name[at:]) for at in cuts if not re.search(r"\.\d+\.|^\d+\.", name[:at]))


def _wording(old: str, new: str) -> str:
    if old and new:
        return f"the old names have `{old}` where the new ones have `{new}`"
    return f"only the {'old' if old else 'new'} names have `{old or new}`"
