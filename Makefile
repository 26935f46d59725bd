# Each target first brings .venv up to date. ARGS goes to the demo or to pytest.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(shell find qnn -name '*.pxi' -o -name '*.[ch]')

.PHONY: demo test test-arm test-windows test-free-threaded sanitize fuzz lint format dist clean

demo: $(VENV)/has-qnn $(VENV)/has-demo-extra
	$(BIN)/python examples/resnet.py $(ARGS)

test: $(VENV)/has-qnn $(VENV)/has-test-extra
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-arm: $(VENV)/has-pip
	PYTHON=$(BIN)/python tests/emulated.sh $(ARGS)

test-windows: $(VENV)/has-pip
	PYTHON=$(BIN)/python tests/windows.sh $(ARGS)

# The safe path, and pytest's import mode, put the installed package before the one in this folder.
test-free-threaded:
	[ -d build/3.14t ] || micromamba create -qy -p $$PWD/build/3.14t -c conda-forge python-freethreading=3.14 pip
	build/3.14t/bin/python -m pip install -qq . hypothesis pytest threadpoolctl
	PYTHONSAFEPATH=1 build/3.14t/bin/python -m pytest --import-mode=append \
		tests/runtime/test_concurrency.py tests/runtime/test_allocator.py $(ARGS)

sanitize: $(VENV)/has-qnn $(VENV)/has-test-extra
	.ci/sanitize $(BIN)/python $(ARGS)

fuzz: $(VENV)/has-qnn $(VENV)/has-test-extra
	$(BIN)/python -m tests.support.fuzz $(ARGS)

lint: $(VENV)/has-qnn $(VENV)/has-lint-extra
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/stubtest --mypy-config-file pyproject.toml --ignore-missing-stub --ignore-disjoint-bases \
		qnn._kernels
	$(BIN)/lint-imports --no-cache
	PATH="$(BIN):$$PATH" cython-lint qnn/_kernels.pyx $(filter %.pxi,$(KERNELS))
	$(BIN)/clang-format --dry-run --Werror $(filter %.c %.h,$(KERNELS))

format: $(VENV)/has-lint-extra
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(filter %.c %.h,$(KERNELS))

dist: $(VENV)/has-pip
	$(BIN)/pip install -qq build
	$(BIN)/python -m build

clean:
	rm -rf $(VENV) build dist qnn.egg-info qnn/*.so

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -qq "pip>=26.3"
	@touch $@

$(VENV)/has-qnn: $(VENV)/has-pip pyproject.toml setup.py qnn/_kernels.pyx $(KERNELS)
	@echo "Compiling the kernels, which takes a minute or two"
	$(BIN)/pip install -qq --editable .
	@touch $@

# Without --only-deps, each extra would compile the kernels again.
$(VENV)/has-%-extra: $(VENV)/has-pip pyproject.toml
	$(BIN)/pip install -qq --only-deps ".[$*]"
	@touch $@
