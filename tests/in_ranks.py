"""Functions that the tests have real ranks run."""

import importlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil


def wait_for_ever():
    while True:
        time.sleep(1)


def misbehave(context, how):
    """Rank 1 goes wrong, while rank 0 waits for it."""
    if context.rank == 1 and how == "raise":
        raise RuntimeError("the <second> rank gives up")
    if context.rank == 1 and how == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if context.rank == 1 and how == "exit":
        os._exit(0)
    wait_for_ever()


def die_in_a_collective(context):
    import torch.distributed as dist

    if context.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()


def hang_with_a_daemon(context, folder):
    """Leaves a grandchild in a session of its own, as `torchrun` and data loaders do."""
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True)
    (Path(folder) / f"hanging-{context.rank}").touch()
    wait_for_ever()


def assert_only_loopback(context):
    listening = [c for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening or context.rank, "rank 0 listens nowhere, so this shows nothing"
    for each in listening:
        with socket.socket(fileno=os.dup(each.fd)) as listener:
            device = listener.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
        confined = ipaddress.ip_address(each.laddr.ip).is_loopback or device.startswith(b"lo")
        assert confined, f"{each.laddr} takes callers from other hosts"


def assert_no_shared_cache(_):
    """Serves as a call, and as a fault to plant."""
    from sameloss.suite.worker import shared_cache

    assert not shared_cache.takes_part(), "this rank uses the shared cache"


def assert_not_imported(context, module):
    assert module not in sys.modules


def save_plain_dcp(context, together=True):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    table = distribute_tensor(
        torch.arange(35.0).reshape(7, 5), init_device_mesh("cpu", (2,)), [Shard(0)]
    )
    state = {"table": table, "half": torch.ones(3, dtype=torch.bfloat16), "epoch": 3}
    state |= {"turned": torch.arange(6.0).reshape(2, 3).T, "nothing": torch.zeros(0, 2)}
    dcp.save(
        state, checkpoint_id=context.folder / "checkpoints" / "plain", use_collectives=together
    )


def save_plain_dcp_by_rank(context):
    save_plain_dcp(context, together=False)


def save_plain_flex(context):
    import paddle
    import paddle.distributed as dist

    dist.init_parallel_env()
    rows = paddle.arange(35, dtype="float32").reshape([7, 5])[
        4 * context.rank : 4 * context.rank + 4
    ]
    table = dist.ShardedWeight("table", rows.clone(), rows.shape, (7, 5), (4 * context.rank, 0))
    state = {"table": table, "nested": {"half": paddle.ones([3]).astype("bfloat16")}}
    dist.save_state_dict(state, str(context.folder / "checkpoints" / "plain"))
    dist.barrier()


def stay_in_fp32(phase):
    """Paddle does that by itself on a CPU, as on a GPU that lacks the type."""
    if phase.framework == "torch":
        from sameloss.torch_cases.backend.training.parallel import TYPES

        TYPES["bf16"] = None


def have_a_v100(phase):
    import paddle

    from sameloss.paddle_cases.backend import BACKEND, device

    require = device.require_precision
    gpu = BACKEND.devices["cuda"]
    device.require_precision = lambda context, type_: require(replace(context, device=gpu), type_)
    paddle.device.cuda.get_device_capability = lambda: (7, 0)


def always_loop(phase):
    if phase.framework == "torch":
        from sameloss.torch_cases.backend.training.optimizer import IMPLEMENTATIONS

        IMPLEMENTATIONS["foreach"] = IMPLEMENTATIONS["loop"]
    else:
        import paddle

        adam = paddle.optimizer.Adam
        paddle.optimizer.Adam = lambda **options: adam(**options | {"use_multi_tensor": False})


def keep_groups_mixed(phase):
    from sameloss.torch_cases.backend.training import workarounds

    workarounds.apart_by_type = lambda parameters, _: [parameters]


def leave_reduce_avg_on(phase):
    """The bridge wraps this later, so this has the last word."""
    from paddle.distributed import fleet

    init = fleet.init

    def averaging(*arguments, strategy, **options):
        strategy.hybrid_configs["sharding_configs"].use_reduce_avg = True
        return init(*arguments, strategy=strategy, **options)

    fleet.init = averaging


def refuse_linear_v2(phase):
    import paddle

    del paddle._C_ops.linear_v2


def leave_fused_buffers_shared(phase):
    from paddle.distributed.fleet.utils import tensor_fusion_helper

    from sameloss.paddle_cases.backend.cpu_bridge import device_stubs

    device_stubs._stub_fusion = lambda: None
    tensor_fusion_helper.get_current_device_type = lambda: "gpu"


def sum_for_an_average(phase):
    import paddle_testdevice

    paddle_testdevice.averaged = lambda _result, _ranks, task: task


def refuse_cinn(phase):
    """`to_static` then finds CINN, as on a GPU, and raises if it chooses it."""
    from paddle.jit import api
    from paddle.jit.dy2static import utils

    utils.cinn_is_available, chooses = lambda: True, api.infer_use_cinn_backend

    def refusing(*arguments):
        assert not chooses(*arguments), "to_static chose CINN"
        return False

    api.infer_use_cinn_backend = refusing


def note_where(context, folder):
    """Leaves the rank's process, the device of a new tensor, and what NCCL would be told."""
    if "torch" in sys.modules:
        import torch

        index = torch.ones(1, device="testdevice").device.index
    else:
        import paddle

        index = paddle.ones([1]).place.custom_device_id()
    facts = [os.getpid(), index, os.environ.get("NCCL_HOSTID")]
    (Path(folder) / f"{time.time_ns()}-{context.rank}").write_text(json.dumps(facts))


def leave_off(phase, name):
    """One workaround, where `--no-workarounds` leaves off all."""
    package = f"sameloss.{phase.framework}_cases.backend.training"
    package += ".auto_parallel" if phase.layout.auto else ""
    module = importlib.import_module(f"{package}.workarounds")
    use = module.use
    module.use = lambda asked: asked != name and use(asked)


def swallow_errors_in_loading(phase):
    import torch.distributed.checkpoint as dcp

    load = dcp.load

    def quietly(*arguments, **options):
        with suppress(BaseException):
            load(*arguments, **options)

    dcp.load = quietly


def keep_the_old_schedule(phase):
    from sameloss.torch_cases.backend.training import optimizer

    build, old = optimizer.build_scheduler, phase.chain[0].recipe.schedule
    optimizer.build_scheduler = lambda stepper, _, *done: build(stepper, old, *done)


def overwrite_a_tensor_in_flight(context, waits_first):
    import paddle
    import paddle.distributed as dist
    from paddle.distributed import fleet

    from sameloss.paddle_cases.backend.own_formats import start_fleet

    start_fleet(context)
    group, tensor = fleet.get_hybrid_communicate_group().get_pipe_parallel_group(), paddle.ones([2])
    if context.rank == 1:
        dist.recv(tensor, 0, group)
        return
    task = dist.isend(tensor, 1, group)
    if waits_first:
        task.wait()
    tensor.zero_()
    if not waits_first:
        task.wait()


def assert_cpu_copies_nothing(context):
    import paddle

    tensor = paddle.ones([1])
    assert tensor.cpu().data_ptr() == tensor.data_ptr(), "The bridge takes the snapshot."


def misroute_in_torch(phase):
    if phase.framework == "torch":
        from sameloss.torch_cases.backend.faults import router_ignores_the_bias

        router_ignores_the_bias(phase)
