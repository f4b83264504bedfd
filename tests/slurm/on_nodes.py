"""Functions that the Slurm tests have real ranks run, and the run that calls one of them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from sameloss.common.drafts import write_whole

NETWORK = "203.0.113.2"


def gather(context, value):
    if "torch" in sys.modules:
        import torch.distributed as dist

        values = [None] * context.layout.world
        dist.all_gather_object(values, value)
    else:
        import paddle.distributed as dist

        values = []
        dist.all_gather_object(values, value)
    return values


def assert_spread(context, _folder):
    nodes = gather(context, os.environ["SLURMD_NODENAME"])
    assert sorted(nodes) == ["node1", "node1", "node2", "node2"], nodes
    assert context.address == NETWORK, context.address
    connections = psutil.Process().net_connections()
    own = {each.laddr.ip for each in connections if each.status == psutil.CONN_ESTABLISHED}
    assert own == {NETWORK}, f"another host could not reach {own}"


def announce(context, folder):
    """Leaves a grandchild in a session of its own, as data loaders do."""
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], start_new_session=True)
    step = f"{os.environ['SLURM_JOB_ID']}.{os.environ['SLURM_STEP_ID']}"
    write_whole({Path(folder) / os.environ["SLURMD_NODENAME"]: f"{step} {os.getpid()}".encode()})


def hang(context, folder):
    announce(context, folder)
    while True:
        time.sleep(1)


def keep_talking(context, folder):
    announce(context, folder)
    while True:
        gather(context, None)
        time.sleep(0.1)


def lose_a_rank(context, folder):
    if context.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    keep_talking(context, folder)


def give_up(context, folder):
    if context.rank == 1:
        raise RuntimeError("the second rank gives up")
    hang(context, folder)


def main(framework, function, layout, *options):
    from sameloss import Layout, Phase, Recipe, Scenario, Train
    from sameloss.common.spec.phase import Call
    from sameloss.common.spec.scenario import Case, Holds
    from sameloss.suite.cli.main import main
    from sameloss.suite.run import catalogue

    write_whole({Path("runner"): b"%d" % os.getpid()})
    # Paddle forms its groups only for training.
    actions = (Train(1), Call(f"on_nodes:{function}", (os.getcwd(),)))
    phase = Phase(Layout(*map(int, layout.split("_"))), Recipe(), actions)
    case = Case(f"{framework}.{function}", Scenario("call", [Holds(phase)]).bound(framework))
    cases = [*catalogue.all_cases(), case]
    catalogue.all_cases = lambda: cases
    return main(["run", "-k", case.id, "--launcher", "slurm", "--out", "out", *options])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
