#!/usr/bin/env bash
# Train on the hosts of an MPI hostfile, with a worker for each slot. Give a host as many slots as it has GPUs.
# All hosts need this folder and the installation at the same paths, and ssh without a password.
# The same command goes on with a run that was stopped.
set -euo pipefail

if (($# < 4)) || [[ ! -f $1 ]]; then
    echo "usage: $0 HOSTFILE OUT es|backprop-baseline train TASK [FLAG...]" >&2
    exit 2
fi
hosts=$1 out=$2
if ! program=$(command -v "$3") || ! mpirun=$(command -v "${SEEDWISE_MPIRUN:-mpirun}"); then
    echo "$0: $3 and ${SEEDWISE_MPIRUN:-mpirun} must both be programs on the PATH" >&2
    exit 2
fi
shift 3

options=(--hostfile "$hosts" --bind-to none)
if [[ $("$mpirun" --version 2>&1) =~ Open\ MPI|OpenRTE ]]; then
    if ((EUID == 0)); then
        options+=(--allow-run-as-root)
    fi
    # MPICH passes the whole environment on, and Open MPI only what is named: all but what belongs to this host,
    # to this login or to the launcher.
    own='^(_|HOME|HOST|HOSTNAME|PWD|OLDPWD|SHLVL|TMPDIR|DISPLAY|XAUTHORITY|KRB5CCNAME|XDG_RUNTIME_DIR|.*_VISIBLE_DEVICES)$'
    own+='|^(SSH|DBUS|XDG_SESSION|SLURM|PBS|OMPI|PRTE|PMIX|PMI)_'
    for name in $(compgen -e | grep -Ev "$own"); do
        options+=(-x "$name")
    done
fi
flags=("--out=$out")
if [[ -f $out/config.toml ]]; then
    flags+=(--resume)
fi

# mpirun kills its ranks too soon after SIGINT or SIGTERM for a checkpoint. SIGUSR1 asks them to save and stop.
set -m
"$mpirun" "${options[@]}" "$program" "$@" "${flags[@]}" </dev/null &
job=$!
set +m
trap 'kill -USR1 "$job"; trap "kill -TERM $job" INT TERM' INT TERM USR1
while kill -0 "$job" 2>/dev/null; do
    wait "$job" || true
done
wait "$job"
