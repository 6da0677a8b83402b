PYTHON ?= python3
VENV ?= .venv

# The extra that this machine's first card needs, or nothing if there is none.
# CUDA 13 takes driver 580 and compute capability 7.5.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null \
	| awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda13" : "cuda12") }')

# Two builds of CuPy in one environment overwrite each other. So the demo keeps one that is there, and the
# tests, which need the CUDA 13 build, get an environment of their own wherever another build belongs.
CUPY := $(notdir $(wildcard $(VENV)/lib/python*/site-packages/cupy*.dist-info))
DEMO_EXTRA := $(if $(CUPY),,$(CUDA))
TEST_VENV := $(if $(filter cuda12,$(CUDA))$(filter-out cupy_cuda13x-%,$(CUPY)),$(VENV)/test,$(VENV))

PYTEST := $(TEST_VENV)/bin/pytest -n auto --dist worksteal
# The folder of the llama.cpp programs that exports are held to, and Ollama's program. By default conda-forge's are installed.
CONDA ?= micromamba
export LLAMA_CPP ?= $(VENV)/llama.cpp/bin
export OLLAMA ?= $(VENV)/ollama/bin/ollama
FLOORS := $(VENV)/floors
# Between them these use every dependency.
FLOOR_TESTS := tests/cli tests/data tests/formats/test_import.py tests/formats/test_fetching.py \
	tests/formats/test_gguf.py tests/runs/test_failures.py tests/runs/test_format.py \
	tests/runs/test_report.py tests/backend/test_threads.py tests/profiling/test_trace.py tests/parallel/test_scripts.py \
	tests/autograd/test_interop.py::test_bfloat16_is_shared_both_ways_on_cuda

.PHONY: demo test test-floors test-peers test-released test-slow test-thorough test-wheel test-windows lint

demo: $(VENV)/installed-demo$(CUDA:%=-%)
	$(VENV)/bin/gpudrop train

test: $(TEST_VENV)/installed-test
	$(PYTEST)

test-slow: $(TEST_VENV)/installed-test
	$(PYTEST) -m 'slow and not peers and not released and not thorough'

test-thorough: $(TEST_VENV)/installed-peers $(LLAMA_CPP)/llama-debug $(OLLAMA) test-floors
	$(PYTEST) -m thorough

test-floors: $(FLOORS)/installed
	$(FLOORS)/bin/pytest -n auto --dist worksteal $(FLOOR_TESTS)
	$(FLOORS)/bin/pytest -m slow tests/runs/test_watching.py -k wandb

test-peers: $(TEST_VENV)/installed-peers $(LLAMA_CPP)/llama-debug $(OLLAMA)
	$(PYTEST) -m 'peers and not thorough'

test-released: $(TEST_VENV)/installed-test
	$(PYTEST) -m 'released and not thorough' tests/released

test-wheel: $(TEST_VENV)/installed-test $(OLLAMA)
	$(TEST_VENV)/bin/pytest -m 'wheel and not thorough' tests/test_wheel.py tests/test_notebook.py

test-windows: | $(VENV)/bin/pip
	VENV='$(VENV)' CONDA='$(CONDA)' tests/windows/run

lint: $(TEST_VENV)/installed-test
	$(TEST_VENV)/bin/ruff check .
	$(TEST_VENV)/bin/ruff format --check .
	$(TEST_VENV)/bin/mypy
	$(TEST_VENV)/bin/lint-imports

$(sort $(VENV)/bin/pip $(TEST_VENV)/bin/pip):
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/installed-demo$(CUDA:%=-%): pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e '.$(DEMO_EXTRA:%=[%])'
	@touch $@

$(TEST_VENV)/installed-test: pyproject.toml | $(TEST_VENV)/bin/pip
	$(TEST_VENV)/bin/pip install -e '.[test]'
	@touch $@

$(TEST_VENV)/installed-peers: pyproject.toml | $(TEST_VENV)/bin/pip
	$(TEST_VENV)/bin/pip install -e '.[test,peers]'
	@touch $@

$(VENV)/llama.cpp/bin/llama-debug: | $(TEST_VENV)/bin/pip
	$(CONDA) create --yes --quiet --prefix $(@:/bin/llama-debug=) --override-channels -c conda-forge \
		'llama.cpp[version=">=9222",build="cpu*"]'

$(VENV)/ollama/bin/ollama: | $(TEST_VENV)/bin/pip
	$(CONDA) create --yes --quiet --prefix $(@:/bin/ollama=) --override-channels -c conda-forge \
		'ollama[version=">=0.24",build="cpu*"]'

# The oldest wheel that each requirement allows, and then the tests' own tools at their newest.
$(FLOORS)/installed: pyproject.toml | $(TEST_VENV)/installed-test
	$(TEST_VENV)/bin/uv venv --clear --python $(TEST_VENV) $(FLOORS)
	$(TEST_VENV)/bin/uv pip install --python $(FLOORS) --resolution lowest-direct --only-binary :all: \
		-r pyproject.toml --extra cuda13 --extra mpi --extra parquet --extra tensorboard --extra wandb
	$(TEST_VENV)/bin/uv pip install --python $(FLOORS) -e . 'cuda-toolkit[crt]' hypothesis mpich pytest pytest-xdist
	@touch $@
