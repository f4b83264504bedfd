#!/usr/bin/env bash
# Starts a Slurm cluster of two nodes on this machine, and runs tests/slurm against it.
#
#   sudo PYTHON=.venv/bin/python scripts/test_slurm.sh [options of pytest]
#
# srun listens on every interface whatever the configuration says, so all of it runs in namespaces
# of its own. Their only network device is loopback, and no process or file can outlive them.
set -euo pipefail
SCRIPT="$(readlink -f "${BASH_SOURCE[0]}")"
source "$(dirname "$SCRIPT")/environments.sh"
PATH="$PATH:/usr/sbin:/sbin"

if [[ $$ != 1 ]]; then
  for program in munged mungekey slurmctld slurmd sbatch ip setpriv unshare; do
    command -v "$program" >/dev/null ||
      cannot_run "$program is missing: install slurmctld, slurmd, slurm-client, munge and iproute2"
  done
  for module in pytest torch paddle; do
    has_module "$ACTIVE" "$module" || cannot_run "$ACTIVE has no $module: set PYTHON to one that has"
  done
  unshare --net --pid --mount --uts --fork true || cannot_run "making namespaces needs root"
  folder="$(mktemp -d)"
  trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait 2>/dev/null; rmdir "$folder"' EXIT
  setpriv --pdeathsig KILL unshare --net --pid --mount-proc --uts --kill-child \
    bash "$SCRIPT" "$folder" "$@" &
  wait $!
  exit
fi

CLUSTER="$1"
shift
mount -t tmpfs -o mode=755 cluster "$CLUSTER"
mkdir "$CLUSTER"/{state,node1,node2,local}
# As on many real hosts, the name resolves to loopback. The second address, which is on the loopback
# device too, stands for the cluster's network.
hostname localhost
ip link set lo up
ip address add 203.0.113.2/32 dev lo label lo:cluster

unset "${!SLURM_@}" "${!SBATCH_@}" "${!SRUN_@}"
export SLURM_CONF="$CLUSTER/slurm.conf"
echo "CgroupPlugin=cgroup/v1" >"$CLUSTER/cgroup.conf" # unused, but v2 would call on systemd
# Null devices for Slurm to hand out as GPUs. They show how it divides them, and nothing more.
for number in 0 1; do mknod "$CLUSTER/gpu$number" c 1 3; done
echo "Name=gpu File=$CLUSTER/gpu[0-1]" >"$CLUSTER/gres.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=sameloss
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$CLUSTER/munge.socket
StateSaveLocation=$CLUSTER/state
SlurmctldPidFile=$CLUSTER/slurmctld.pid
SlurmdPidFile=$CLUSTER/%n.pid
SlurmdSpoolDir=$CLUSTER/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
MessageTimeout=60
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=16000 Gres=gpu:2
NodeName=node1 NodeAddr=127.0.0.1 Port=6821
NodeName=node2 NodeAddr=203.0.113.2 Port=6822
PartitionName=all Nodes=ALL Default=YES
CONF

daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null || true' EXIT

start() {
  "$@" >>"$CLUSTER/daemons.log" 2>&1 &
  daemons+=($!)
}

await() {
  local limit=$((SECONDS + 120))
  until "$@" 2>/dev/null; do
    if ((SECONDS > limit)) || ! kill -0 "${daemons[-1]}" 2>/dev/null; then
      tail -n 30 "$CLUSTER/daemons.log" >&2
      fail "the cluster did not come up"
    fi
    sleep 0.2
  done
}

both_are_idle() {
  [[ "$(sinfo --noheader --format='%D %t')" == "2 idle" ]]
}

mungekey --create --keyfile="$CLUSTER/munge.key"
start munged --foreground --force --socket="$CLUSTER/munge.socket" \
  --key-file="$CLUSTER/munge.key" --pid-file="$CLUSTER/munge.pid" --seed-file="$CLUSTER/munge.seed"
await test -S "$CLUSTER/munge.socket"
start slurmctld -D
start slurmd -D -N node1
# The second node has a folder `local` of its own, as real nodes have their own /tmp.
start unshare --mount sh -c 'mount -t tmpfs local "$0" && exec slurmd -D -N node2' "$CLUSTER/local"
await both_are_idle

cd "$ROOT"
"$ACTIVE" "$RUN_MODULE" pytest tests/slurm/on_cluster.py --basetemp="$CLUSTER/shared" "$@"
