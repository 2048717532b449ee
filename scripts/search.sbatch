#!/usr/bin/env bash
# Runs the driver as a Slurm job that requeues itself shortly before each time limit, until the run ends.
# From the environment that has neuroevo: sbatch scripts/search.sbatch scripts/slurm.py OPTIONS -- COMMAND --out DIR
#SBATCH --job-name=neuroevo
#SBATCH --time=12:00:00
#SBATCH --mem=4G
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

python "$@" &
driver_pid=$!
trap 'kill $driver_pid; wait $driver_pid || scontrol requeue "$SLURM_JOB_ID"' USR1
trap 'kill $driver_pid; wait $driver_pid' TERM
wait $driver_pid
