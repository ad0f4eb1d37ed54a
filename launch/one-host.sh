#!/usr/bin/env bash
# Train on this host: a worker for each GPU, or else for each core or each OMP_NUM_THREADS cores.
# WORKERS sets another number.
# The same command goes on with a run that was stopped.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 OUT es|backprop-baseline train TASK [FLAG...]" >&2
    exit 2
fi
out=$1
shift

if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    gpus=$(tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep --count '^[^-]' || true)
else
    gpus=$(nvidia-smi --list-gpus 2>/dev/null | grep --count '^GPU' || true)
fi
cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc) # nproc would print these in place of the count
threads=1
if [[ ${OMP_NUM_THREADS:-} =~ ^[1-9][0-9]* ]]; then
    threads=${BASH_REMATCH[0]}
fi
shares=$((cores > threads ? cores / threads : 1))
flags=(--workers "${WORKERS:-$((gpus > 0 ? gpus : shares))}" "--out=$out")
if [[ -f $out/config.toml ]]; then
    flags+=(--resume)
fi
exec "$@" "${flags[@]}"
