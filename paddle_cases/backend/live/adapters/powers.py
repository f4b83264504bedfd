"""Adam's powers of beta. Each is one number for a whole parameter, even beside a shard of one."""

from dataclasses import replace

from sameloss.common.state.regions import Region
from sameloss.common.state.slots import POWERS
from sameloss.suite.live.protocol import Placing

ONE = Region.all_of([1])


def place(placing: Placing) -> None:
    for state in placing.states:
        for parameter, slot, value in state.slots:
            if slot in POWERS and id(parameter) in placing.parts:
                parts = placing.parts.get(id(value), placing.parts[id(parameter)])
                placing.parts[id(value)] = [
                    replace(part, region=ONE, shape=(1,), start=0) for part in parts
                ]
