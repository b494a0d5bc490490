# One target for each job. Each sets up what it needs. ARGS="--flag=value" passes flags through.

PYTHON ?= python3
# `make install CUDA=1` on a login node that has no driver itself; CUDA= to leave CUDA out.
CUDA ?= $(shell test -e /proc/driver/nvidia/version -o -e /usr/lib/wsl/lib/libcuda.so && test `uname -m` = x86_64 && echo 1)

PY := .venv/bin/python
ESTIMATOR_PY := .venv-estimator/bin/python
ENV := .venv/.installed$(if $(CUDA),-cuda)
ESTIMATOR_ENV := .venv-estimator/.installed$(if $(CUDA),-cuda)
BENCHMARK_ENV := .venv-benchmark/.installed
PIP := -m pip install --quiet --disable-pip-version-check --compile

.DEFAULT_GOAL := help
.PHONY: help install train-shakespeare train-chatbot train-census train-census-estimator sample \
	chat tensorboard doctor verify-gpu worker fetch-data new-recipe test test-estimator test-slow \
	benchmark-improvements benchmark-scale install-estimator serve train-finetune train-classify test-transformers \
	benchmark-classify \
	test-cluster test-installation lint benchmark benchmark-quality benchmark-release benchmark-remote benchmark-tables lock

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / { sub("%", "NAME", $$1); printf "  %-24s%s\n", $$1, $$2 }' Makefile

install: $(ENV) ## Build .venv, with CUDA where there is an NVIDIA driver

install-estimator: $(ESTIMATOR_ENV) ## Build .venv-estimator, with TensorFlow 2.15

train-shakespeare: $(ENV) ## Train the character RNN
	@$(PY) -m recipes.shakespeare $(ARGS)

train-chatbot: $(ENV) ## Train the seq2seq chatbot
	@$(PY) -m recipes.chatbot $(ARGS)

train-finetune: $(ENV) ## Fine-tune a pretrained chatbot
	@$(PY) -m recipes.finetune $(ARGS)

train-classify: $(ENV) ## Train the text classifier, or an FAQ bot
	@$(PY) -m recipes.classify $(ARGS)

train-census: $(ENV) ## Train wide & deep
	@$(PY) -m recipes.census $(ARGS)

train-census-estimator: $(ESTIMATOR_ENV) ## Train wide & deep as a tf.estimator, on TensorFlow 2.15
	@$(ESTIMATOR_PY) -m recipes.census_estimator $(ARGS)

train-%: recipes/%.py $(ENV) ## Train recipes/NAME.py
	@$(PY) -m recipes.$* $(ARGS)

sample: $(ENV) ## Generate text with the trained character RNN
	@$(PY) -m recipes.shakespeare --mode=sample $(ARGS)

chat: $(ENV) ## Talk to the trained seq2seq chatbot
	@$(PY) -m recipes.chatbot --mode=chat $(ARGS)

serve: $(ENV) ## Serve the trained seq2seq chatbot: a chat page and an OpenAI-compatible API
	@$(PY) -m recipes.chatbot --mode=serve $(ARGS)

tensorboard: $(ENV) ## Show all runs in TensorBoard
	@$(PY) -m tools.show_runs --logdir=runs $(ARGS)

doctor: $(ENV) ## Show the GPUs, and check that training works on the chosen one
	@$(PY) -m common.devices $(ARGS)

verify-gpu: $(ENV) ## Check the recipes on a real GPU, and print a report
	@$(PY) -m tools.verify_gpu $(ARGS)

worker: $(ENV) ## Start a worker, so that --remote can use this machine's GPU
	@$(PY) -m common.worker $(ARGS)

fetch-data: $(ENV) ## Download and prepare the standard data, for nodes with no network
	@$(PY) -m common.data.catalogue.fetch $(ARGS)

# The names reach the tool as text, which neither make nor the shell expands.
unexport NAME FROM
new-recipe: export NEW_NAME := $(value NAME)
new-recipe: export NEW_FROM := $(value FROM)
new-recipe: $(ENV) ## Start a recipe and its test: NAME=mine [FROM=chatbot]
	@$(PY) -m tools.new_recipe --name="$$NEW_NAME" --source="$${NEW_FROM:-template}"

test: $(ENV) ## Run the tests
	$(PY) -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

test-estimator: $(ENV) $(ESTIMATOR_ENV) ## Test the Estimator recipe in its own environment
	$(PY) -m pytest -m estimator $(ARGS)

test-slow: $(ENV) ## Test packaging, the docs' commands, and KILLS=50 random kills
	KILLS=$(or $(KILLS),50) $(PY) -m pytest --numprocesses=2 --dist=worksteal -m slow $(ARGS)

test-transformers: $(ENV) $(BENCHMARK_ENV) ## Compare the pretrained chatbot with the transformers library
	$(PY) -m pytest -m transformers $(ARGS)

test-installation: $(ENV) ## Resolve the pins for each Python, and load the real CUDA libraries
	$(PY) $(PIP) uv
	$(PY) -m pytest -m installation $(ARGS)

test-cluster: $(ENV) ## Submit the job scripts to real single-node schedulers (as root)
	$(PY) -m pytest -m cluster $(ARGS)

lint: $(ENV) ## Check style, types and the direction of imports
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	.venv/bin/lint-imports --no-cache

benchmark: $(ENV) $(ESTIMATOR_ENV) $(BENCHMARK_ENV) ## Time the recipes against Keras, PyTorch and trees
	@$(PY) -m benchmarks.speed $(ARGS)

benchmark-quality: $(ENV) $(BENCHMARK_ENV) ## Train recipes with their defaults, and report scores, time and memory
	@$(PY) -m benchmarks.quality $(ARGS)

benchmark-scale: $(ENV) ## Measure time and memory on data of ten times the usual size
	@$(PY) -m benchmarks.scale $(ARGS)

benchmark-release: $(ENV) ## Compare the default scores and speed with an earlier commit
	@$(PY) -m benchmarks.release $(ARGS)

benchmark-improvements: $(ENV) ## Measure what each improvement adds to the textbook models
	@$(PY) -m benchmarks.improvements $(ARGS)

benchmark-tables: $(ENV) $(BENCHMARK_ENV) ## Score and time wide & deep against CatBoost, on a folder of tables
	@$(PY) -m benchmarks.tables $(ARGS)

benchmark-classify: $(ENV) $(BENCHMARK_ENV) ## Score and time the text classifier against sentence-transformers
	@$(PY) -m benchmarks.classify $(ARGS)

benchmark-remote: $(ENV) ## Measure how much a slow network delays --remote (as root)
	@$(PY) -m benchmarks.remote $(ARGS)

lock: $(ENV) ## Pin the dependencies again
	$(PY) $(PIP) uv
	$(PY) -m uv pip compile --quiet --no-header --no-annotate --universal --python-version=3.11 \
		--extra=dev pyproject.toml --output-file=requirements.txt $(ARGS)
	$(PY) -m uv pip compile --quiet --no-header --no-annotate --python-version=3.11 \
		requirements/estimator.in --output-file=requirements/estimator.txt $(ARGS)
	$(PY) -m uv pip compile --quiet --no-header --no-annotate --python-version=3.11 \
		--python-platform=x86_64-manylinux_2_28 --extra=cuda pyproject.toml \
		--constraints=requirements.txt $(ARGS) | grep -- '^nvidia-.*-cu12' > requirements/cuda.txt

$(ENV): requirements.txt requirements/cuda.txt pyproject.toml
	@$(if $(wildcard $(PY)),$(PY),$(PYTHON)) -c 'import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit( \
		"%s is Python %d.%d, but 3.11, 3.12 or 3.13 is needed. Delete any .venv, and use: make PYTHON=python3.13" \
		% (sys.executable, *sys.version_info[:2]))'
	@echo "Setting up .venv, which takes a few minutes the first time." >&2
	@test -x $(PY) || $(PYTHON) -m venv .venv
	@$(PY) $(PIP) -r requirements.txt $(if $(CUDA),-r requirements/cuda.txt) >&2
	@$(PY) $(PIP) --no-deps --editable . >&2
	@touch $@ .venv/.installed

# Where Python 3.11 is not on the PATH, uv finds or downloads one.
$(ESTIMATOR_ENV): requirements/estimator.txt
	@echo "Setting up .venv-estimator, with TensorFlow 2.15." >&2
	@test -x $(ESTIMATOR_PY) || python3.11 -m venv .venv-estimator 2>/dev/null || { \
		$(MAKE) --no-print-directory install && $(PY) $(PIP) uv && \
		$(PY) -m uv venv --quiet --clear --seed --python=3.11 .venv-estimator; } >&2
	@$(ESTIMATOR_PY) $(PIP) -r $< $(if $(CUDA),'tensorflow[and-cuda]') >&2
	@touch $@ .venv-estimator/.installed

$(BENCHMARK_ENV): requirements/benchmark.txt
	@test -x .venv-benchmark/bin/python || $(PYTHON) -m venv .venv-benchmark
	@.venv-benchmark/bin/python $(PIP) -r $< >&2
	@touch $@
