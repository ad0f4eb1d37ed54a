#!/usr/bin/env bash
# Train under Slurm, with a task for each GPU:
#   sbatch --nodes 2 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 4 launch/slurm.sbatch OUT es train TASK
# A job that is pre-empted, or that nears its time limit, is queued again and goes on with its run.
# If srun does not start your MPI by default, set SLURM_MPI_TYPE: pmix for Open MPI, and pmi2 for MPICH.
#SBATCH --job-name=seedwise
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@120
set -euo pipefail

if (($# < 3)) || [[ ! -v SLURM_JOB_ID ]]; then
    echo "usage: sbatch [OPTION...] slurm.sbatch OUT es|backprop-baseline train TASK [FLAG...]" >&2
    exit 2
fi
out=$1
shift

gpus=${SLURM_GPUS_ON_NODE:-0}
if ((gpus > 0 && gpus != ${SLURM_NTASKS_PER_NODE:-0})); then
    echo "a node has $gpus GPUs: give sbatch --ntasks-per-node $gpus" >&2
    exit 2
fi
cores=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cores}
flags=("--out=$out")
if [[ -f $out/config.toml ]]; then
    flags+=(--resume)
fi

summary() {
    cat "$out/summary.json" 2>/dev/null || true
}
before=$(summary)

# Slurm itself queues a pre-empted job again, and a cancelled one must not be. Both get SIGTERM.
ended=false
trap 'ended=true' TERM
status=0
srun --kill-on-bad-exit --cpus-per-task "$cores" "$@" "${flags[@]}" || status=$?
# The first rank to exit with 130 gets the others killed, and srun gives their status. The run was saved before that.
after=$(summary)
if ((status != 0)) && [[ $after != "$before" && $after =~ \"stop_reason\":\ *\"signal\" ]]; then
    status=130
fi
if ! $ended && ((status == 130)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
