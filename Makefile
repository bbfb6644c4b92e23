# Every target creates the environment that it needs. PINS narrows the versions, as in PINS=torch==2.15.0.
PYTHON ?= python3
VENV ?= .venv
PINS ?=
BIN = $(VENV)/bin
OLDEST = $(VENV)/oldest
# The newest Python for which Triton 3.6 is built.
OLDEST_PYTHON ?= python3.14
MACHINE = cpu-$$($(BIN)/python -c "from bench.cpu_records import CPU, records; print(records.get_machine_name(CPU))")

.PHONY: bench test test-compilation test-oldest-triton oldest-environment test-releases machine-code lint records docs gpu-report fingerprints

bench: $(VENV)/installed
	$(BIN)/tfm bench $(ARGS)

test: $(VENV)/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not compilation" $(ARGS)

# The tests that compile for GPUs or other CPUs, which takes minutes until the compilers' caches are warm.
test-compilation: $(VENV)/installed-test
	$(BIN)/pytest -q -n 2 --dist worksteal -m compilation

# What depends on the version, on the oldest supported PyTorch and Triton, in an environment of their own.
test-oldest-triton: oldest-environment
	$(OLDEST)/bin/pytest -q -n 2 --dist worksteal tests/kernels/test_launches.py tests/kernels/test_gpu_plans.py
	$(OLDEST)/bin/pytest -q tests/adapters/test_precision.py tests/models/test_interface.py -k "rule_for_cuda or cuda_attention or tracers or (compile and tabpfn)"

oldest-environment:
	$(MAKE) $(OLDEST)/installed-test VENV=$(OLDEST) PYTHON=$(OLDEST_PYTHON) PINS="torch==2.11.0 triton==3.6.0"

# Every kernel at every size, for every GPU. The tests take a sample of this.
machine-code: $(VENV)/installed-test oldest-environment
	for gpu in sm_80 sm_89 sm_90 sm_100 sm_120; do $(BIN)/python -m bench.kernel_stats --target $$gpu || exit; done
	$(OLDEST)/bin/python -m bench.kernel_stats
	$(OLDEST)/bin/python -m bench.kernel_stats --hosts

# The adapters on each known release of the libraries; ARGS=--oldest takes only the oldest.
test-releases: $(VENV)/installed-test
	$(BIN)/python -m tests.releases $(VENV)/releases $(ARGS)

lint: $(VENV)/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

records: $(VENV)/installed-test
	$(BIN)/pip install -q -e ".[records]" $(PINS)
	$(BIN)/python -m bench.cpu_records $(ARGS)
	$(BIN)/tfm bench --rows 1000 --json bench/results/$(MACHINE)-bench.json
	$(BIN)/tfm bench --model peers --rows 500,1000,2000,4000,8000 --json bench/results/$(MACHINE)-scaling.json
	$(BIN)/python -m bench.int8_attention
	$(BIN)/python -m bench.compile_times
	$(BIN)/python -m bench.traffic --json bench/results/traffic.json
	$(BIN)/python -m bench.traffic --hosts --json bench/results/traffic-hosts.json
	$(BIN)/python -m bench.traffic --training --json bench/results/traffic-training.json
	$(BIN)/python -m bench.pages

docs: $(VENV)/installed-test
	$(BIN)/python -m bench.pages

gpu-report: $(VENV)/installed-test
	$(BIN)/python -m bench.gpu_report $(ARGS); status=$$?; $(BIN)/python -m bench.pages; exit $$status

fingerprints: $(VENV)/installed-test
	$(BIN)/python -c "from tfm.adapters.registry import record_fingerprints; record_fingerprints()"

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e ".[plot,tabicl,sdm,tabpfn]" $(PINS)
	touch $@

$(VENV)/installed-test: $(VENV)/installed
	$(BIN)/pip install -q -e ".[test]" $(PINS)
	touch $@
