PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NEWEST := $(VENV)-newest
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# Two workers share the cores, so idle threads must sleep rather than spin.
run_tests = OMP_WAIT_POLICY=passive $(1)/bin/pytest -q -n 2 --dist worksteal

# Installing skips bytecode, most of which nothing imports. So the first import must write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-all test-newest pytest lint demo

test: $(VENV)/.dev
	$(MAKE) --no-print-directory --jobs=2 lint pytest

test-all:
	BITLATHE_THOROUGH=1 $(MAKE) --no-print-directory test
	$(MAKE) --no-print-directory test-newest

# What a new user gets: today's torch, beside the libraries that need its torchvision.
test-newest:
	test -x $(NEWEST)/bin/python || $(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --no-compile --upgrade --editable ".[dev]" \
		torch torchvision timm sentence-transformers
	$(call run_tests,$(NEWEST))

pytest: $(VENV)/.dev
	$(call run_tests,$(VENV))

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(VENV)/.hf
	rm -rf build/demo
	$(BIN)/bitlathe quantize $(DEMO_MODEL) -o build/demo
	$(BIN)/bitlathe generate build/demo "Why is the sky blue?"

# $(VENV)/.NAME records that the extra NAME is installed.
$(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	touch $@
