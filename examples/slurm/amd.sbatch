#!/bin/bash
# For LUMI-G, whose four MI250X are eight GPUs. The site's lines have not been run on a cluster.
#SBATCH --job-name=psfit
#SBATCH --time=02:00:00
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The site's lines: add your --account, and load the ROCm that CuPy was built with.
#SBATCH --partition=standard-g
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
module load cray-mpich rocm
source "$HOME/psfit-env/bin/activate"
export ROCM_HOME=$ROCM_PATH
export NCCL_SOCKET_IFNAME=hsn # RCCL must take the Slingshot network
device=cuda                   # CuPy's name for an AMD GPU too
most_requeues=20
# Task i takes GPU i. These are the seven cores nearest to each, which needs the whole node.
cores=fe000000000000,fe00000000000000,fe0000,fe000000,fe,fe00,fe00000000,fe0000000000
launch=(srun --cpu-bind="mask_cpu:$cores")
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
