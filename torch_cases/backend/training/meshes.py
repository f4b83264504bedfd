"""The device meshes of a layout."""

import torch
from torch.distributed.device_mesh import DeviceMesh

from sameloss.common.spec.layout import AXES, Layout


class Meshes:
    """A layout's device meshes. `dense` has the axes pp, dp and tp. Its dp spans the CP ranks too,
    which have the same weights and other tokens. `experts` cuts that axis into edp and ep."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout, self.device_type = layout, device_type
        self._grid = torch.arange(layout.world).reshape(*layout.sizes.values())
        replicas = layout.dp * layout.cp
        data = {"dp": replicas}
        if layout.sharding == "hsdp":
            data = {"replicate": 2, "shard": replicas // 2}
        self.dense = self._mesh(("edp", "ep", "cp"), data)
        self.data = self.dense[tuple(data)]
        self.experts = self.context = None
        if layout.ep > 1:
            sizes = {"edp": replicas // layout.ep, "ep": layout.ep}
            self.experts = self._mesh(("edp", "cp", "ep"), sizes)
        if layout.cp > 1:
            self.context = self._mesh(("edp", "ep", "cp"), {"dp": layout.dp, "cp": layout.cp})["cp"]

    def pipeline_ends(self) -> list[list[int]]:
        """The first and the last rank of each pipeline."""
        pipelines = self._grid.movedim(AXES.index("pp"), -1).reshape(-1, self.layout.pp)
        ends: list[list[int]] = pipelines[:, [0, -1]].tolist()
        return ends

    def _mesh(self, order: tuple[str, ...], sizes: dict[str, int]) -> DeviceMesh:
        """A mesh whose middle axes are `sizes`, over the grid's axes in that `order`."""
        ranks = self._grid.permute(*map(AXES.index, ("pp", *order, "tp")))
        shape = {"pp": self.layout.pp, **sizes, "tp": self.layout.tp}
        return DeviceMesh(
            self.device_type, ranks.reshape(*shape.values()), mesh_dim_names=tuple(shape)
        )
