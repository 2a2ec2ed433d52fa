PYTHON ?= python3
BIN := .venv/bin
OPEN_MPI := .venv-openmpi/bin
SITE := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
RANK_TESTS := python -m pytest -q --with-mpi -p no:cacheprovider tests/ranks
JOB_TESTS := python -m pytest -q -n 2 --dist loadfile tests/jobs

# Many containers set it. Every rank would then compile the package, and pytest its plugins, anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-unit test-jobs test-ranks test-openmpi lint bench bench-gpu

run: .venv/installed
	$(BIN)/mpirun -np 8 $(BIN)/python -m decentsgd.train $(ARGS)

# Jobs and ranks spend much of their time waiting, so two suites run at once.
test: .venv/installed-dev
	$(MAKE) -j 2 test-jobs test-ranks test-unit

test-unit: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 tests/unit tests/virtual

test-jobs: .venv/installed-dev
	$(BIN)/$(JOB_TESTS)

test-ranks: .venv/installed-dev
	timeout 1200 $(BIN)/mpiexec -n 8 $(BIN)/$(RANK_TESTS)

test-openmpi: .venv-openmpi/installed
	timeout 1200 $(OPEN_MPI)/mpiexec --oversubscribe --allow-run-as-root --bind-to none -n 8 $(OPEN_MPI)/$(RANK_TESTS) -m 'not any_mpi'
	$(OPEN_MPI)/$(JOB_TESTS) -m 'not any_mpi'

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy decentsgd

bench: .venv-openmpi/installed
	$(OPEN_MPI)/pip install --quiet --no-deps 'decent-dp==0.2.3' loguru 'torchft==0.2.0'
	$(OPEN_MPI)/pip install --quiet 'opentelemetry-sdk==1.39.*' 'opentelemetry-exporter-otlp-proto-http==1.39.*'
	$(OPEN_MPI)/python -m benchmarks $(ARGS)

# It installs nothing, so that it runs without a network: in .venv if there is one, and else in PYTHON.
bench-gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.speed.gpu $(ARGS)

.venv/installed: setup.cfg setup.py decentsgd/algorithms/mean/kernels/cpu.c
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[mpich,plot]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[mpich,dev]'
	touch $@

# The two MPI wheels cannot share a folder. This environment holds Open MPI and borrows the rest from .venv.
.venv-openmpi/installed: .venv/installed-dev
	$(BIN)/python -m venv .venv-openmpi
	$(OPEN_MPI)/pip install --quiet 'openmpi>=5.0.8,<6'
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE))')" > "$$($(OPEN_MPI)/python $(SITE))/borrowed.pth"
	touch $@
