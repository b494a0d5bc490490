#!/bin/bash
# Run this from the checkout, after `make install CUDA=1 fetch-data`:
#
#   sbatch jobs/slurm.sh [RECIPE [FLAGS...]]
#
# Two minutes before the time limit the run saves and exits. Submit it again to resume.
#
#SBATCH --job-name=recipe
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=01:00:00
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Slurm signals only this shell, so `exec` replaces the shell with Python.
exec "${RECIPES_PYTHON:-.venv/bin/python}" -m "recipes.${1:-shakespeare}" "${@:2}"
