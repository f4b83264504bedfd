"""Finds the owners of a converted optimizer's state that has only numbers. See docs/convert.md."""

from collections import defaultdict, deque
from collections.abc import Sequence

from sameloss.common.checkpoint.conversion.saved_model import SavedModel, numbered, shape_of, turned
from sameloss.common.checkpoint.portable_model import Numbering
from sameloss.suite.portable.links import Link, LinkedModel

Order = tuple[str, ...]  # the stored name for each number


def give_owners(saved: SavedModel, numbering: Numbering, linked: LinkedModel) -> bool:
    """Put the state under the stored names, if the loading optimizer leaves only one way to."""
    search = _Search(saved, numbering, linked)
    orders = {each for each in search.by_groups() if search.fits(each)} or search.by_the_model()
    if len(orders) != 1:
        return False
    (order,) = orders
    if not numbering.order and saved.framework != linked.reader.framework:
        # A port may have its layers in another order, and nothing would show that.
        shapes = [saved.weights[name].shape for name in order]
        if saved.slots and len(set(shapes)) < len(shapes):
            return False
    states = {name: saved.slots.get(numbered(at)) for at, name in enumerate(order)}
    saved.slots = {n: turned(s) if n in saved.in_out else s for n, s in states.items() if s}
    saved.trained, saved.numbering = set(order), None
    return True


class _Search:
    def __init__(self, saved: SavedModel, numbering: Numbering, linked: LinkedModel) -> None:
        self.saved, self.numbering = saved, numbering
        self.links = [each for each in linked.links if each.parts[0].is_held]
        if len({chunk for link in self.links for chunk in link.parts[0].chunks}) > 1:
            self.links = []  # the stages of a pipeline have no order in common
        self._places = {name: at for at, name in enumerate(numbering.order)}

    def by_groups(self) -> list[Order]:
        """The orders that the saved optimizer had, if it was built like the loading one."""
        places = [part.place for link in self.links for part in link.parts]
        if None in places or len(set(places)) < len(places):  # each rank has a list of its own
            return []
        groups: dict[int, list[Link]] = defaultdict(list)
        for link in sorted(self.links, key=_place):
            groups[_place(link)[0]].append(link)
        names = list(map(self._names, groups.values()))
        if list(map(len, names)) != list(filter(None, self.numbering.groups)):
            return []
        found = [tuple(name for group in names for name in group)]
        # If it has simply its model's order, then the saved one may have had that of its own.
        own = {id(link): at for at, link in enumerate(self.links)}
        lists = ([own[id(link)] for link in group] for group in groups.values())
        if all(each == sorted(each) for each in lists):
            found.append(tuple(name for group in names for name in self._as_saved(group)))
        return found

    def by_the_model(self) -> set[Order]:
        """Deal the model's parameters out to the groups. Each must fit the next number of one."""
        names = self._as_saved(self._names([e for e in self.links if e.parts[0].is_trained]))
        if not self.numbering.follows_the_model or len(names) != sum(self.numbering.groups):
            return set()
        numbers = iter(range(len(names)))
        groups = [deque(next(numbers) for _ in range(size)) for size in self.numbering.groups]
        owners = {}
        for name in names:
            fitting = [group for group in groups if group and self._fits(group[0], name)]
            if len(fitting) != 1:
                return set()
            owners[fitting[0].popleft()] = name
        return {tuple(owners[number] for number in sorted(owners))}

    def fits(self, order: Order) -> bool:
        return all(self._fits(number, name) for number, name in enumerate(order))

    def _fits(self, number: int, name: str) -> bool:
        shape, own = shape_of(self.saved.slots.get(numbered(number), {})), self.saved.weights[name]
        return shape in (None, own.shape[::-1] if name in self.saved.in_out else own.shape)

    def _names(self, links: Sequence[Link]) -> list[str]:
        """One stored name for each stored tensor of these."""
        weights = self.saved.weights
        found = ([n for n in names if n in weights] for link in links for names in link.names)
        return [self.saved.first_name(names[0]) for names in found if names]

    def _as_saved(self, names: list[str]) -> list[str]:
        return sorted(names, key=lambda name: self._places.get(name, 0))


def _place(link: Link) -> tuple[int, int]:
    return min(part.place or (0, 0) for part in link.parts)
