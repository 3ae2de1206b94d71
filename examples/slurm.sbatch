#!/bin/bash
# A run that outlives time limits and pre-emption. See docs/clusters.md.
#
#   sbatch --gpus-per-node 8 examples/slurm.sbatch recipe.yaml --out runs/big
#
# Options of sbatch, such as --nodes, win over the lines below.
#SBATCH --job-name=tunery
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The same command starts the run and goes on with it.
srun tunery train "$@" --resume
code=$?

# Slurm requeues a job that it pre-empts, but not one that reaches its time limit.
if [ "$code" -eq $((128 + $(kill -l USR1))) ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
