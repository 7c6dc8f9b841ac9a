#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00

# One task for each GPU. If the job is stopped, submit it again: the run resumes from its last epoch.
srun dior fit --preset gpu --config examples/new_dataset.yaml --trainer.num_nodes 2 --trainer.devices 4
