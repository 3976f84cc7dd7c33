#!/bin/bash
# For nodes with four NVIDIA GPUs and Open MPI. The site's lines have not been run on a cluster.
#SBATCH --job-name=psfit
#SBATCH --time=02:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The site's lines: adapt the counts, the modules and --mpi. `srun --mpi=list` shows the kinds.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
module load openmpi cuda
source "$HOME/psfit-env/bin/activate"
device=cuda
most_requeues=20
# NCCL and CUDA-aware MPI need each task to see its node's other GPUs.
launch=(srun --mpi=pmix --cpus-per-task="$SLURM_CPUS_PER_TASK" --cpu-bind=cores --gpu-bind=none)
# End of the site's lines.

progress() { cksum run.ckpt 2> /dev/null; }
before=$(progress)

"${launch[@]}" psfit doctor || exit
"${launch[@]}" --kill-on-bad-exit psfit fit shards/ --target y -k 50 --device "$device" \
    --checkpoint run.ckpt --resume --profile --out model.json
status=$?

if [ "$status" -eq 143 ]; then # SIGTERM came
    if [ "$(progress)" = "$before" ]; then
        echo "This run added nothing to run.ckpt, so the job ends here. Give it more --time." >&2
    elif [ "${SLURM_RESTART_COUNT:-0}" -ge "$most_requeues" ]; then
        echo "The job ends after $most_requeues requeues. Submit it again to go on." >&2
    else
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
