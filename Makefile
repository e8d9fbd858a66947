PYTHON ?= python3
# The versions that the register and spill checks were made with. `make test PINS=` takes the newest.
PINS ?= torch==2.13.0 "nvidia-cuda-nvrtc==13.0.*; sys_platform != 'darwin'"
BIN := .venv/bin

.PHONY: demo test quick stress compat lint docs

demo: .venv/ready
	$(BIN)/epifuse demo

test: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 12 --dist worksteal

# Every part of the kernels once, and some random combinations of them. It needs a GPU.
quick: .venv/ready
	$(BIN)/pytest -q -n auto -m gpu tests/kernels/test_kernel_parts.py \
		tests/kernels/test_stress.py::test_combined_features_on_poisoned_workspaces \
		tests/models/test_modules_fp8.py::test_a_gated_mlp_of_many_tiles \
		tests/moe/test_moe_fp8.py::test_a_layer_of_many_tiles

# Without PyTorch's allocator, each tensor ends where its memory does. cuda-bindings probes the
# driver for symbols, which would count as errors.
stress: .venv/ready
	$(BIN)/pytest -q -n auto --maxprocesses 12 --stress tests/kernels/test_stress.py
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no --error-exitcode 1 \
		$(BIN)/pytest -q tests/kernels/test_kernel_parts.py

# A quick subset on the oldest PyTorch that pyproject.toml allows, and on the newest that pip can
# install. Each has its own environment, which takes about 5 GB with a CUDA build.
compat: compat-oldest compat-newest

TORCH_oldest := torch==2.11.*
TORCH_newest := torch
COMPAT_TESTS := tests/runtime/test_torch_compat.py tests/matmul/test_matmul.py \
	tests/epilogues/test_tracing.py tests/autograd/test_autograd_state.py \
	tests/compile/test_compile.py tests/compile/test_dispatch_modes.py \
	tests/quantization/test_qtensor.py tests/backend/test_cross_entropy.py \
	tests/backend/test_complex_numbers.py
# timm needs torchvision, which does not load beside every build of PyTorch. It does beside the one
# that pip installs with it, so the tests of timm's architectures run here.
PACKAGES_newest := timm
TESTS_newest := tests/backend/test_architectures.py
# These tests are slow: they build C++ with Inductor, or check the arithmetic of every format.
COMPAT_SKIPS := inductor or each_block or any_magnitude

compat-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --upgrade '$(TORCH_$*)' $(PACKAGES_$*) --editable . \
		pytest pytest-xdist
	.venv-$*/bin/python -c 'import epifuse, torch; print("PyTorch", torch.__version__)'
	.venv-$*/bin/pytest -q -n auto --maxprocesses 12 -m 'not gpu' -k 'not ($(COMPAT_SKIPS))' \
		$(COMPAT_TESTS) $(TESTS_$*)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Builds the manual into site/, and fails on a broken link or anchor.
docs: .venv/ready
	PATH="$(BIN):$$PATH" NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PINS) --editable '.[dev]'
	touch $@
