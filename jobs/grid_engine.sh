#!/bin/bash
# Run this from the checkout, after `make install CUDA=1 fetch-data`:
#
#   qsub jobs/grid_engine.sh [RECIPE [FLAGS...]]
#
# With -notify, the run saves before it is suspended or killed. Submit it again to resume.
#
#$ -N recipe
#$ -S /bin/bash
#$ -cwd
#$ -j y
#$ -V
#$ -l gpu=1
#$ -notify

# The -notify signals would kill this shell, so `exec` replaces the shell with Python. A plain
# `gpu=1` does not name a GPU.
# The recipe claims a free one, and waits if another job is still releasing it.
exec "${RECIPES_PYTHON:-.venv/bin/python}" -m "recipes.${1:-shakespeare}" --gpu_wait=60 "${@:2}"
