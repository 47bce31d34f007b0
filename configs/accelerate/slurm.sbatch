#!/usr/bin/env bash
# From the root of a checkout, with its environment active:
#   sbatch configs/accelerate/slurm.sbatch pretrain/mae.py --config vit_base --data shards/photos --out runs/mae
# The job requeues itself before its time is up, and is requeued when pre-empted. Each start resumes the run.
#SBATCH --job-name=maekit
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

first_machine=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# Requeueing sends SIGTERM to every process, and the run saves before it exits.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1

srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' maekit \
    --config_file configs/accelerate/many_machines.yaml \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first_machine" \
    "$@" &
wait $!
