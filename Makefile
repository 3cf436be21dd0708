# Each target makes the environment that it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
PEERS := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python
PACKAGES := . $(wildcard plugins/*) model_zoo
SOURCES := zcore $(wildcard plugins/*/zcore_*/) model_zoo/zcore_zoo examples/plugin/zcore_int8 examples/*.py benchmarks/*.py
NATIVE := $(wildcard plugins/*/setup.py plugins/*/csrc/*)

.PHONY: demo test test-all lint gpu-check bench bench-disk wheels

demo: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/finetune.py

test: .venv/ready
	$(PYTEST)

test-all: .venv/ready
	$(PYTEST) --zcore-all

# The parity cases on another torch, as in `make test-torch-2.11.0`.
test-torch-%: .venv/torch-%
	PYTHONPATH=$(abspath $<) $(PYTEST) tests/test_parity.py tests/test_property.py tests/test_native_code.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES)
	$(BIN)/lint-imports

gpu-check: .venv/ready
	$(BIN)/python benchmarks/gpu_check.py

bench: .venv/peers
	$(PEERS) benchmarks/standard_job.py --plot docs/speed.png
	$(BIN)/python benchmarks/adam.py
	$(PEERS) benchmarks/experts.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/scale.py

# DeepSpeed compiles its asynchronous I/O at first use, for which it needs libaio-dev.
bench-disk: .venv/peers
	$(BIN)/python benchmarks/disk.py
	$(PEERS) benchmarks/standard_job.py --jobs disk

wheels: .venv/tools
	rm -rf dist
	for package in $(PACKAGES); do $(BIN)/python -m build --outdir dist $$package || exit 1; done

.venv/peers: .venv/ready
	$(BIN)/pip install -q deepspeed==0.20.3
	touch $@

.PRECIOUS: .venv/torch-%
.venv/torch-%: | .venv/ready
	$(BIN)/pip install -q --target $@ torch==$*

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q build
	touch $@

.venv/ready: .venv/tools requirements-dev.txt $(PACKAGES:%=%/pyproject.toml) $(NATIVE)
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-build-isolation $(PACKAGES:%=-e %)
	touch $@
