PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint gpu-check image-check

demo: $(VENV)/.installed
	$(VENV)/bin/wsipipe demo

test: $(VENV)/.installed-dev
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# Installs and downloads nothing, so that it runs on an offline node: give PYTHON an environment with the dev extra.
gpu-check:
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) -m tests.benchmarks.extract_speed --gpu

# Not part of CI: it takes about ten minutes and 25 GB. BUILD_FLAGS="--build-arg CUDA=cpu" checks another image.
image-check:
	tests/image_check.sh $(BUILD_FLAGS)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[dev,snakemake]'
	touch $@ $(VENV)/.installed
