"""A rank's process. If it is not forked, it starts as `python -m ... FOLDER [RANK]`.

A rank writes how it ended to `rank-N.end`, and then waits to be killed. If it exited at once, its
peers would fail too, and their errors would hide the real cause.
"""

import faulthandler
import json
import os
import pkgutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from sameloss.common.drafts import write_whole
from sameloss.suite.backend import backend_for
from sameloss.suite.backend.context import RankContext
from sameloss.suite.launch import node, processes, slurm
from sameloss.suite.launch.discovery import import_for_ranks
from sameloss.suite.launch.plan import LaunchPlan
from sameloss.suite.worker import shared_cache

# NCCL refuses two ranks on one GPU of one host. So each rank gets a host id of its own, and NCCL
# is kept to sockets, which is the one way between hosts that needs nothing more of the GPU.
SHARING = {
    "NCCL_NET": "Socket",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
}


def run_rank(folder: Path, rank: int) -> None:
    processes.redirect_output(folder / f"rank-{rank}.log")
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # gloo's I/O thread spins while the main thread holds a lock. Under the default policy it
    # pre-empts that thread, and each collective then wastes a whole time slice.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    faulthandler.enable()
    write_whole({folder / f"rank-{rank}.pid": b"%d" % os.getpid()})
    plan = _await_devices(folder)
    with (folder / f"rank-{rank}.stack").open("w") as stack:
        left = float((folder / "deadline").read_text()) - time.time()
        faulthandler.dump_traceback_later(max(left, 0.01), file=stack)
        try:
            status, message = _run(folder, plan, rank)
        except BaseException as error:  # DCP's CheckpointException is no Exception
            status, message = "error", _summary(error)
            traceback.print_exc()
        sys.stdout.flush()
        sys.stderr.flush()
        end = json.dumps([time.time(), status, message])
        write_whole({folder / f"rank-{rank}.end": end.encode()})
        faulthandler.cancel_dump_traceback_later()
    os.kill(os.getppid(), signal.SIGCHLD)  # wakes the supervisor, and harms no other parent
    while True:
        signal.pause()


def _await_devices(folder: Path) -> LaunchPlan:
    """Wait until the phase has its devices, and import the framework in the meantime."""
    if not (folder / "deadline").exists():
        with suppress(Exception):  # it raises again in `_run`, which reports it
            import_for_ranks(str(LaunchPlan.read(folder).phase.framework))
    while not (folder / "deadline").exists():
        time.sleep(0.02)
    return LaunchPlan.read(folder)


def _run(folder: Path, plan: LaunchPlan, rank: int) -> tuple[str, str]:
    from sameloss.suite.backend.trainer import Unsupported
    from sameloss.suite.worker.phase_runner import missing_api, run_phase

    context = _context(folder, plan, rank)
    if missing := missing_api(plan.phase, context.device):
        return "skip", f"{missing} is not in this installation"
    if plan.plant:
        shared_cache.keep_out()
        function, *arguments = plan.plant.split()
        try:
            pkgutil.resolve_name(function)(plan.phase, *arguments)
        except (ImportError, AttributeError) as error:
            return "skip", f"the fault could not be planted: {error}"
    if plan.launcher == "slurm":
        context = node.locate(context)
    if not context.spans_hosts:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if context.shares_device:
        os.environ.update(SHARING, NCCL_HOSTID=f"sameloss-rank-{rank}")
    try:
        run_phase(plan.phase, context, plan.workarounds)
    except Unsupported as reason:
        return "skip", str(reason)
    return "done", ""


def _context(folder: Path, plan: LaunchPlan, rank: int) -> RankContext:
    layout, on_slurm = plan.phase.layout, plan.launcher == "slurm"
    turn = int(os.environ["SLURM_LOCALID"]) if on_slurm else rank
    device = plan.devices[turn % len(plan.devices)]
    count = len(set(plan.devices)) * (slurm.nodes() if on_slurm else 1)
    return RankContext(rank, layout, folder, device, not device.is_cpu and layout.world > count)


def _summary(error: BaseException) -> str:
    lines = f"{type(error).__name__}: {error}".strip().splitlines()
    frame = traceback.extract_tb(error.__traceback__)[-1]
    shown = lines if len(lines) <= 8 else [*lines[:3], "...", *lines[-4:]]
    return "\n".join([*shown, f"(in {frame.name}, {frame.filename}:{frame.lineno})"])


def report_exit(folder: Path, rank: int, status: int) -> None:
    write_whole({folder / f"rank-{rank}.exit": b"%d" % os.waitstatus_to_exitcode(status)})


def main() -> None:
    """Run the rank as a child, so that its exit is reported alike under every launcher."""
    folder = Path(sys.argv[1])
    plan = LaunchPlan.read(folder)
    stock = backend_for(plan.phase.framework).rank_variable
    variable = "SLURM_PROCID" if plan.launcher == "slurm" else stock
    rank = int(sys.argv[2] if len(sys.argv) > 2 else os.environ[variable])
    work, ended = partial(run_rank, folder, rank), partial(report_exit, folder, rank)
    if plan.launcher == "slurm":
        node.run_with_heartbeat(folder, rank, work, ended)
    else:
        ended(os.waitpid(processes.fork(work), 0)[1])
        sys.exit(1)


if __name__ == "__main__":
    main()
