# Each target installs what it needs into .venv. The machine needs only make and Python 3.11 to 3.13.

PYTHON ?= python3
PYTEST_ARGS ?=
# Each process gets a run of neighbouring tests, which share their workers.
PARALLEL := --numprocesses 2 --dist worksteal
BIN := .venv/bin
UV := $(BIN)/uv --system-certs
CODE := $(wildcard benchmarks examples fastai_xla nbs tests tools setup.py)
# The manual's pages, and the site's own files.
MANUAL := /nbs/(index|api|self_test|guide/|tutorials/|[^/]+\.(md|svg|lua|css|yml|txt)$$)
METADATA := pyproject.toml settings.ini setup.py Makefile
# The version of everything in .venv, so that a new release of some dependency cannot break an unchanged checkout.
LOCK := tools/constraints.txt

# The stacks that the tests run on. Each libtpu is the one that goes with its torch_xla.
TORCH := torch==2.9.0 torch_xla==2.9.0
LIBTPU := 'libtpu==0.0.21.1'
python-kaggle := 3.12
stack-kaggle := torch==2.8.0 torch_xla==2.8.0
libtpu-kaggle := libtpu==0.0.17
python-colab := 3.13
# Colab's image comes with fastai, so it fixes the versions around that too. Kaggle's has none, and gets the newest.
stack-colab := $(TORCH) fastai==2.8.8 fastcore==2.2.12 fasttransform==0.0.2 plum-dispatch==2.9.0 \
	fastprogress==1.1.6 cloudpickle==3.1.2 psutil==5.9.5 numpy==2.1.3 pandas==2.2.3 scikit-learn==1.6.1 \
	ipykernel==6.17.1 ipython==7.34.0 transformers==5.15.0
libtpu-colab := $(LIBTPU)
# A package registry may refuse libtpu, and everything but the TPU's compiler works without it.
OR_GO_ON := || echo "libtpu could not be installed. Whatever needs the TPU's compiler will be skipped."

# uv compiles no bytecode, so let Python keep what it compiles. Every worker imports torch, torch_xla and fastai.
unexport PYTHONDONTWRITEBYTECODE

# uv cannot see past pyenv's shims, so show it the interpreters themselves.
PYENV_BINS := $(subst $() ,,$(addsuffix :,$(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[23]*/bin)))

.PHONY: help demo test lint test-notebooks test-python test-full test-platforms test-kaggle test-colab format lock bench soak docs readme
.NOTPARALLEL:

help: ## List the targets
	@sed -nE 's/^([a-z-]+):.*## (.*)/\1\t\2/p' Makefile | expand -t 16

demo: .venv/.library ## Train on scikit-learn's digits, on 8 replicas
	$(BIN)/python examples/demo.py

test: lint test-notebooks docs test-python ## Everything that CI runs
	@$(BIN)/python tools/test_notebooks.py --list-skipped

lint: .venv/.dev ## Style, types, layers, and that the notebooks are clean and exported
	$(BIN)/ruff check $(CODE)
	$(BIN)/ruff format --check $(CODE)
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python tools/check_notebooks.py

# The examples are tiny, so threads and an optimizing compiler cost more time than they save.
test-notebooks: export OMP_NUM_THREADS := 1
test-notebooks: export XLA_FLAGS := $(shell cat tests/quick_compile.flags)
test-notebooks: .venv/.dev ## Run the notebooks' examples
	$(BIN)/python tools/test_notebooks.py

test-python: .venv/.dev ## Run pytest, with PYTEST_ARGS
	$(BIN)/pytest $(PARALLEL) $(PYTEST_ARGS)

test-full: .venv/.dev ## Run the tests marked `full`, which `test` leaves out and a weekly job runs
	$(BIN)/pytest $(PARALLEL) --full -m full $(PYTEST_ARGS)

test-platforms: test-kaggle test-colab ## Run pytest on Kaggle's and Colab's versions, with PYTEST_ARGS

test-kaggle test-colab: test-%: .venv-%/.dev
	.venv-$*/bin/pytest $(PARALLEL) $(PYTEST_ARGS)

format: .venv/.dev ## Format the code, then clean and export the notebooks
	$(BIN)/ruff check --select I --fix $(filter-out fastai_xla,$(CODE))
	$(BIN)/ruff format $(CODE)
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

lock: | $(BIN)/uv ## Move .venv's pinned versions to the newest that settings.ini allows
	printf '%s\n' '.[dev]' $(TORCH) | $(UV) pip compile - --quiet --upgrade --python-version 3.11 \
		--no-emit-package fastai_xla --no-annotate --custom-compile-command 'make lock' --output-file $(LOCK)

bench: .venv/.dev ## Time a step against hand-written torch_xla loops
	$(BIN)/python benchmarks/bench.py

soak: .venv/.dev ## Make many calls in a row, some with faults, and kill 100 resumable runs
	$(BIN)/python tests/soak.py

# One worker, because several Quartos race for their shared cache and fail with "database is locked".
docs: .venv/.dev ## Build the manual in _docs, and check it and README.md
	tools/with_quarto.sh $(BIN)/nbdev-docs --n-workers 1 --path-re '$(MANUAL)'
	tools/with_quarto.sh $(BIN)/python tools/check_docs.py

readme: .venv/.dev ## Generate README.md from nbs/index.ipynb
	tools/with_quarto.sh $(BIN)/nbdev-readme

$(BIN)/uv:
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet 'uv>=0.13'

.venv/.library: $(METADATA) $(LOCK) | $(BIN)/uv
	$(UV) pip install --python .venv --constraint $(LOCK) --editable .
	touch $@

.venv/.dev: $(METADATA) $(LOCK) | $(BIN)/uv
	$(UV) pip install --python .venv --constraint $(LOCK) --editable '.[dev]'
	$(UV) pip install --python .venv $(LIBTPU) $(OR_GO_ON)
	touch $@ .venv/.library

.venv-kaggle/.dev .venv-colab/.dev: .venv-%/.dev: $(METADATA) | $(BIN)/uv
	test -x $(@D)/bin/python || PATH="$(PYENV_BINS)$$PATH" $(UV) venv --no-project --python $(python-$*) $(@D)
	$(UV) pip install --python $(@D) --editable '.[test]' $(stack-$*)
	$(UV) pip install --python $(@D) $(libtpu-$*) $(OR_GO_ON)
	touch $@
