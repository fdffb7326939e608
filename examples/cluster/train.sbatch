#!/bin/bash
#SBATCH --job-name=shardwise
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
#
# sbatch examples/cluster/train.sbatch CONFIG.yaml [key=value ...]
#
# Not run under Slurm. The environment, the model and run.dir must be at the same paths on every node.
# --mem=0 asks for all of a node's memory, which --exclusive does not. Set --time to what your partition allows.
#
# Ten minutes before the time limit the run saves, and the job queues itself again. After a pre-emption or a failed
# node, Slurm queues it again; Ray's nodes end with the job, so it goes on from its last periodic checkpoint.
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk '{print $1; exit}')
port=$((20000 + SLURM_JOB_ID % 10000))

# Ray reports usage unless told not to, and probes cloud metadata addresses unless this file exists.
export RAY_USAGE_STATS_ENABLED=0
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' > ~/ray_bootstrap_config.yaml

# srun hands this on, so only this job's processes can use its cluster.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

for node in "${nodes[@]}"; do
    role=("--address=$head:$port")
    [ "$node" != "${nodes[0]}" ] || role=(--head "--port=$port" --include-dashboard=false)
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --block "${role[@]}" \
        --node-ip-address="$(getent ahostsv4 "$node" | awk '{print $1; exit}')" &
    for _ in $(seq 120); do
        (: > "/dev/tcp/$head/$port") 2>/dev/null && break
        sleep 1
    done
done

shardwise train "$@" launch.backend=ray "launch.address=$head:$port" "launch.nodes=${#nodes[@]}" &
driver=$!
time_is_up=false
trap 'signalled=true time_is_up=true; kill -USR1 $driver || true' USR1
trap 'signalled=true time_is_up=false; kill -TERM $driver || true' TERM  # scancel too, which must not queue it again
signalled=true
while $signalled; do  # a signal ends `wait` early
    signalled=false
    wait $driver && status=0 || status=$?
done
if [ $status = 75 ] && $time_is_up; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
