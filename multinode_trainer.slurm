#!/usr/bin/env bash
# Trains $CONFIG_FILE on Slurm nodes, with a task for each device, and requeues itself until the
# run is done. Your site's settings go on the command line, and overrides after the script:
#
#   CONFIG_FILE=job.toml sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 multinode_trainer.slurm
#
# It installs nothing. See docs/clusters.md.
#
#SBATCH --job-name=titanlite
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@300
set -euo pipefail

job_field() {
    scontrol show job "$SLURM_JOB_ID" | grep -Po -m 1 "(^|\s)$1=\K\S+" || true
}

# This is a copy in Slurm's spool folder, so the checkout is beside the original, or here.
root=$(dirname "$(job_field Command)")
[[ -f $root/scripts/set_up.py ]] || root=$PWD
python=python3
if [[ -f $root/scripts/set_up.py && -d $root/titanlite ]]; then
    python=$(python3 "$root/scripts/set_up.py" --no-install)
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
fi

job=(--job.config_file "${CONFIG_FILE:-$root/train_configs/debug_model.toml}" "$@")

# Once a task has ended, the others get two minutes. --kill-on-bad-exit would take the first
# status 75 for a failure, and kill rank 0 while it closes its files.
options=(--wait=120 --kill-on-bad-exit=0)
# NCCL needs each task to see the other GPUs of its node, which --gpus-per-task would hide.
if [[ -n ${SLURM_GPUS_ON_NODE:-}${SLURM_GPUS_PER_TASK:-} ]]; then options+=(--gpu-bind=none); fi
if [[ -z ${SLURM_NTASKS_PER_NODE:-}${SLURM_NTASKS:-} ]]; then
    tasks=$("$python" -m titanlite.launcher "${job[@]}")
    options+=(--ntasks-per-node="$tasks" --ntasks=$((tasks * SLURM_JOB_NUM_NODES)))
else
    tasks=${SLURM_NTASKS_PER_NODE:-$(((SLURM_NTASKS - 1) / SLURM_JOB_NUM_NODES + 1))}
fi
cores=${SLURM_CPUS_PER_TASK:-$((SLURM_CPUS_ON_NODE / tasks))}
if ((cores)); then options+=(--cpus-per-task="$cores"); else options+=(--overcommit); fi

# Slurm signals the ranks directly. This shell only has to outlive them, and to forward a warning
# that was sent to it alone.
trap : TERM
trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
srun "${options[@]}" "$python" -m titanlite train "${job[@]}" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
status=0
wait "$step" || status=$?

# Status 75 means that the run saved a new step and has more to do. scancel ends in it too, but a
# cancelled job is no longer running, and has neither run out of time nor been preempted.
if ((status == 75)) && [[ $(job_field JobState) == RUNNING || $(job_field Reason) == TimeLimit ||
    $(job_field PreemptTime) == [0-9]* ]]; then
    echo "Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
