#!/bin/bash
# train.sbatch, which must lie beside this file, once for each budget. An array index is a budget in per cent.
#
#   sbatch -n 8 [--array=5,20] launch/sweep.sbatch [FLAGS of python -m decentsgd.train]
#
# The runs go to budget-INDEX under SWEEP_OUT (default: runs/sweep-JOBID).
#
#SBATCH --job-name=decentsgd-sweep
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR1@180
#SBATCH --array=10,25,50,100
set -euo pipefail

percent=${SLURM_ARRAY_TASK_ID:?submit this script with sbatch}
for flag; do
    if [[ ${flag%%=*} == --budget || ${flag%%=*} == --out ]]; then
        echo "error: a sweep sets ${flag%%=*} itself; choose budgets with --array and the folder with SWEEP_OUT" >&2
        exit 2
    fi
done
budget=$(printf '%d.%02d' $((percent / 100)) $((percent % 100)))
out=${SWEEP_OUT:-runs/sweep-$SLURM_ARRAY_JOB_ID}/budget-$percent

# Slurm runs a copy of this file, but remembers where it came from.
job=$(scontrol show job "${SLURM_ARRAY_JOB_ID}_$percent")
folder=$(sed -n 's|^ *Command=\(.*\)/[^/]*\.sbatch.*|\1|p' <<<"$job")
exec bash "$folder/train.sbatch" --budget "$budget" --out "$out" "$@"
