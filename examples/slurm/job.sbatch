#!/bin/bash
#SBATCH --job-name=manyworld --nodes=2 --ntasks=4 --time=30 --signal=B:USR1@60
# Usage: sbatch job.sbatch build/bin/collectives examples/slurm/squares.py
#
# Runs a few collectives. Then runs a pool, until SIGUSR1 or a minute before the time limit.
set -euo pipefail
collectives=$1 squares=$2

mapfile -t nodes < <(scontrol show hostnames)
MANYWORLD_TOKEN=$(openssl rand -hex 32)
# Jobs that share a node get different ports.
export MANYWORLD_TOKEN MASTER_ADDR=${nodes[0]} MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

srun "$collectives"

# on NODE COMMAND...: a step of one task.
on() { srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" "${@:2}"; }

address=$MASTER_ADDR:$MASTER_PORT
for node in "${nodes[@]}"; do
  # Slurm restarts no task, so this does. A replica that has drained exits with 0.
  until on "$node" python "$squares" serve "$address"; do sleep 1; done &
done

# The batch script runs on the first node, and so does the leader.
python "$squares" lead "$address" &
leader=$!
trap 'kill "$leader"' USR1
# The signal interrupts the first wait. When the script ends, Slurm ends the replicas.
wait "$leader" || wait "$leader"
