PYTHON ?= python3
VENV ?= .venv
# More arguments for pytest or the benchmark: make test ARGS="-k solve"
ARGS ?=

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
INSTALL := "$(BIN)/python" -m pip install --disable-pip-version-check --quiet

# Open MPI would refuse to start in a container, where one is root, or with more ranks than cores.
export OMPI_ALLOW_RUN_AS_ROOT := 1
export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM := 1
export OMPI_MCA_rmaps_base_oversubscribe := 1
export PRTE_MCA_rmaps_default_mapping_policy := :oversubscribe

.PHONY: help demo test test-stress test-wheel test-dask-cuda test-cupy test-petsc docs lint bench launcher
.NOTPARALLEL:

help:
	@echo "make demo    partition a generated matrix and solve it on two MPI ranks"
	@echo "make test    run the tests"
	@echo "make test-stress       run the stress tests, and the slowest of the others"
	@echo "make test-wheel        build the wheel, and try it and each extra in a clean environment"
	@echo "make test-dask-cuda    run a sample of the Dask tests with dask-cuda, and the oldest supported Dask"
	@echo "make test-cupy         run GPU tests with the real CuPy and dask-cuda, over a stand-in for NVIDIA's driver"
	@echo "make test-petsc        run the tests of the PETSc shell, with petsc4py from micromamba"
	@echo "make docs    run the manual's examples, and build it as a site in build/site"
	@echo "make lint    run ruff, mypy and import-linter"
	@echo "make bench   time products on this machine's CPU, beside SciPy and MKL"
	@echo "Each installs what it needs into $(VENV)."

demo: $(VENV)/.with-mpi launcher
	@mkdir -p build/demo
	$(VENV)/bin/ust-dist partition gallery:poisson3d:48 build/demo/A.ust --shards 4 --overwrite
	$(VENV)/bin/ust-dist info build/demo/A.ust
	$(VENV)/bin/ust-dist solve build/demo/A.ust --engine mpi --workers 2 -o build/demo/x.npy --overwrite

test: $(VENV)/.with-test launcher
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow and not manual" $(ARGS)

# Slurm's tests mostly wait, so three processes keep two cores busy.
test-stress: $(VENV)/.with-test launcher
	$(VENV)/bin/python -m pytest -n 3 --dist worksteal -m slow $(ARGS)

# ARGS=--whole-cuda also installs CUDA's mathematical libraries, which take 4 GB.
test-wheel: $(VENV)/.with-test-wheel
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist loadgroup tests/wheel $(ARGS)

# uv installs these, so that the clean environments find NumPy, SciPy and Arrow in its cache.
$(VENV)/.with-test-wheel: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing ust-dist[test-wheel] into $(VENV)"
	@$(INSTALL) uv
	@"$(BIN)/uv" pip install --quiet --python "$(BIN)/python" --editable ".[test-wheel]"
	@touch $@

test-dask-cuda:
	$(MAKE) VENV=$(VENV)/dask-cuda $(VENV)/dask-cuda/.with-test-dask-cuda
	$(VENV)/dask-cuda/bin/python -c "import dask_cuda"
	$(VENV)/dask-cuda/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow" \
		tests/frames/test_dataframes.py tests/frames/test_arrays.py tests/engines/test_dask_*.py $(ARGS)

# It shares the environment of test-dask-cuda. tests/standin/selection.py says which tests it runs.
CUPY_VENV ?= $(VENV)/dask-cuda
test-cupy:
	$(MAKE) VENV=$(CUPY_VENV) $(CUPY_VENV)/.with-test-cupy
	STANDIN_GPUS=4 $(CUPY_VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -p tests.standin.selection $(ARGS)

test-petsc: $(VENV)/petsc/.ready
	$(VENV)/petsc/bin/python -m pytest tests/petsc $(ARGS)

$(VENV)/petsc/.ready: pyproject.toml | $(VENV)/bin/pip
	micromamba create --yes --quiet --prefix "$(abspath $(VENV))/petsc" --channel conda-forge \
		python=3.11 petsc4py mpich mpi4py pip
	$(VENV)/petsc/bin/python -m pip install --disable-pip-version-check --quiet --editable . pytest pytest-timeout
	@touch $@

# The variable turns off the theme's advertisement of its successor.
docs: $(VENV)/.with-test $(VENV)/.with-docs launcher
	$(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal -m manual tests/manual $(ARGS)
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build

# mypy reads the types of the optional libraries, which the test extra brings.
lint: $(VENV)/.with-lint $(VENV)/.with-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.with-bench launcher
	$(VENV)/bin/python benchmarks/spmv.py $(ARGS)

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "ust-dist needs Python 3.11 or later. Name one: make PYTHON=python3.11 ..." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing ust-dist[$*] into $(VENV)"
	@$(INSTALL) --editable ".[$*]"
	@touch $@

# The mpich wheel would shadow the machine's own MPI. Cray's has no mpiexec, so its module is looked for too.
launcher: | $(VENV)/bin/pip
	@command -v mpiexec >/dev/null || test -n "$$CRAY_MPICH_DIR" || \
		{ echo "This machine has no MPI: installing the mpich wheel into $(VENV)"; $(INSTALL) mpich; }
