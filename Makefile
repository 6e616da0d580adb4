PYTHON ?= python3
VENV ?= .venv

.PHONY: demo test lint gpu-check image-check lock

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

# Takes the latest versions that the test tools allow. Run it with Python 3.11 on x86-64 Linux, and then test.
lock:
	scratch=$$(mktemp -d) && trap 'rm -rf "$$scratch"' EXIT \
	&& $(PYTHON) -m venv "$$scratch" \
	&& "$$scratch/bin/pip" install --quiet --upgrade setuptools '.[dev,snakemake]' \
	&& "$$scratch/bin/python" tests/lock.py >"$$scratch/lock" && cp "$$scratch/lock" requirements.lock

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml requirements.lock | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --constraint requirements.lock --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml requirements.lock | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --constraint requirements.lock --editable '.[dev,snakemake]'
	touch $@ $(VENV)/.installed
