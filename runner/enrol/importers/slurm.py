"""What `#SBATCH` lines and srun's options say of the machines, as the variables that Slurm would set."""

import re

_COUNTS = {
    r"--nodes[= ]+|-N ?": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    r"--ntasks[= ]+|-n ?": ("SLURM_NTASKS",),
    r"--ntasks-per-node[= ]+": ("SLURM_NTASKS_PER_NODE",),
    r"(?:--gpus-per-node[= ]+|--gres[= ]+gpu:)(?:[\w-]+:)?": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
    r"--cpus-per-task[= ]+|-c ?": ("SLURM_CPUS_PER_TASK",),
}


def batch_options(script: str) -> str:
    return " ".join(re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", script))


def slurm_variables(options: str) -> dict[str, list[str]]:
    counts = {names: re.findall(rf"(?<!\S)(?:{flag})(\d+)(?!\S)", options) for flag, names in _COUNTS.items()}
    return {name: found[-1:] for names, found in counts.items() if found for name in names}
