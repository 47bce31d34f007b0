#!/usr/bin/env bash
# From the root of a checkout, with its environment active:
#   sbatch configs/accelerate/slurm.sbatch pretrain/mae.py --config vit_base --data shards/photos --out runs/mae
# The job requeues itself before its time is up, and is requeued when pre-empted. Each start resumes the run.
#SBATCH --job-name=maekit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
export WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_JOB_NUM_NODES))

# One task for each GPU, with no launcher between: a launcher would cut the time to save down to its own 30 s.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=none \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec python "$@"' maekit "$@" &
run=$!

warned=false
trap 'warned=true; kill -USR1 "$run"' USR1  # srun passes it on, and the run saves and exits
trap : TERM  # on pre-emption the run gets the signal too, and saves while this waits

status=0
wait "$run" || status=$?
while kill -0 "$run" 2>/dev/null; do  # a signal ends `wait` early
    status=0
    wait "$run" || status=$?
done
if $warned && ((status != 0)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
