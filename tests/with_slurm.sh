#!/usr/bin/env bash
# Run a command beside a throwaway single-node Slurm. Needs root on Debian or Ubuntu:
#   tests/with_slurm.sh .venv/bin/pytest tests/experiments/test_slurm.py
# The daemons live in a private network namespace, on loopback, and end with the command.
set -euo pipefail

if [[ -z ${INSIDE_NAMESPACE:-} ]]; then
    if ! command -v slurmctld >/dev/null || ! command -v ip >/dev/null; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq slurm-wlm munge iproute2
    fi
    INSIDE_NAMESPACE=1 exec unshare --net --uts "$0" "$@"
fi

hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # without a second address, Slurm's name lookups find no IPv4
home=$(mktemp -d)
chmod 755 "$home"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$home"' EXIT
mkdir "$home/state" "$home/spool"

export SLURM_CONF=$home/slurm.conf STABLIB_TEST_SLURM=1
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$home/munge.socket,cred_expire=10
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=localhost Default=YES State=UP
CONF

mungekey --create --keyfile "$home/munge.key"
munged --foreground --force --key-file "$home/munge.key" --socket "$home/munge.socket" \
    --pid-file "$home/munged.pid" --seed-file "$home/munge.seed" >"$home/munged.log" 2>&1 &
sleep 1
slurmctld -D >"$home/slurmctld.log" 2>&1 &
slurmd -D >"$home/slurmd.log" 2>&1 &
for _ in {1..30}; do
    if [[ $(sinfo --noheader --format %T 2>/dev/null) == idle ]]; then
        "$@"
        exit
    fi
    sleep 1
done
tail "$home"/*.log >&2
echo "Slurm did not start; its logs are above." >&2
exit 1
