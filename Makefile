# Each target makes the environment that it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 8 --dist worksteal
PEERS := PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python
PACKAGES := . $(wildcard plugins/*) model_zoo
SOURCES := zcore $(wildcard plugins/*/zcore_*/) model_zoo/zcore_zoo examples/plugin/zcore_int8 examples/*.py benchmarks/*.py
NATIVE := $(wildcard plugins/*/setup.py plugins/*/csrc/*)
# One rank for each accelerator, or else two on the CPU.
DEMO_RANKS := import torch; print(torch.accelerator.device_count() if torch.accelerator.is_available() else 2)

.PHONY: demo test test-slow test-install test-all lint gpu-check bench bench-disk wheels

demo: .venv/ready
	OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node "$$($(BIN)/python -c "$(DEMO_RANKS)")" \
		examples/finetune.py

test: .venv/ready
	HF_HUB_OFFLINE=1 $(PYTEST) -m "not slow and not install"

test-install: .venv/ready
	$(PYTEST) -m install

test-slow: .venv/ready
	$(PYTEST) -m slow

test-all: .venv/ready
	$(PYTEST) --zcore-all

# The parity cases on another torch, as in `make test-torch-2.11.0`.
test-torch-%: .venv/torch-%
	PYTHONPATH=$(abspath $<) $(PYTEST) tests/test_parity.py tests/test_property.py tests/test_native_code.py

# The tests that use transformers on another version of it, as in `make test-transformers-5.17.0`.
# Its huggingface_hub may be older, and lack the pytest plugin that the pinned one announces.
test-transformers-%: export PYTEST_ADDOPTS += -p no:huggingface_hub
test-transformers-%: .venv/transformers-%
	PYTHONPATH=$(abspath $<) $(PYTEST) plugins/transformers plugins/moe_ep/tests/test_topology.py tests/test_parity.py \
		-m "not slow" -k "transformers or gpt2 or bert or llama or mixtral or qwen"

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(SOURCES)
	$(BIN)/lint-imports

# This one installs nothing if PYTHON is given, or has a torch of its own.
ifeq ($(filter gpu-check,$(MAKECMDGOALS)),gpu-check)
HAS_TORCH := $(shell $(PYTHON) -B -c "import importlib.util as u; print(u.find_spec('torch') and 1 or '')")
CHECK_PYTHON := $(if $(HAS_TORCH)$(filter-out file,$(origin PYTHON)),$(PYTHON))
endif
gpu-check: $(if $(CHECK_PYTHON),,.venv/ready)
	$(or $(CHECK_PYTHON),$(BIN)/python) -B benchmarks/from_source.py benchmarks/gpu_check.py $(if $(PARTS),--parts $(PARTS))

bench: .venv/peers
	$(PEERS) benchmarks/standard_job.py --plot docs/speed.png
	$(BIN)/python benchmarks/adam.py
	$(PEERS) benchmarks/experts.py
	$(PEERS) benchmarks/parallel.py
	$(BIN)/python benchmarks/checkpoints.py
	$(BIN)/python benchmarks/long_runs.py
	$(BIN)/python benchmarks/python_time.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/meetings.py
	$(BIN)/python benchmarks/report_cost.py
	$(BIN)/python benchmarks/activations.py --parts speed --plot docs/activations.png
	$(BIN)/python benchmarks/host_budget.py
	$(BIN)/python benchmarks/front_ends.py
	$(BIN)/python benchmarks/small_state.py --parts error text fine-tuning memory

# DeepSpeed compiles its asynchronous I/O at first use, for which it needs libaio-dev.
bench-disk: .venv/peers
	$(BIN)/python benchmarks/disk.py
	$(BIN)/python benchmarks/small_state.py --parts disk
	$(BIN)/python benchmarks/qlora.py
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

.PRECIOUS: .venv/transformers-%
.venv/transformers-%: | .venv/ready
	$(BIN)/pip install -q --target $@ transformers==$*

.venv/tools:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q build
	touch $@

.venv/ready: .venv/tools requirements-dev.txt $(PACKAGES:%=%/pyproject.toml) $(NATIVE)
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/pip install -q --no-build-isolation $(PACKAGES:%=-e %)
	touch $@
