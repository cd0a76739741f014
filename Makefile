# Every target sets up what it needs: the virtual environment, Python packages and system packages.
PYTHON ?= python3
VENV ?= .venv
# Installed only into an environment that has no torch yet.
TORCH ?= torch==2.13.0
PYTEST_ARGS ?= -n 2 --dist loadfile

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

QT_PACKAGES := fonts-dejavu-core libdbus-1-3 libegl1 libfontconfig1 libgl1 libglib2.0-0 libxcb-cursor0 \
	libxcb-icccm4 libxcb-image0 libxcb-keysyms1 libxcb-randr0 libxcb-render-util0 libxcb-shape0 \
	libxcb-xkb1 libxkbcommon-x11-0
TEST_PACKAGES := gdb hdf5-tools
FULL_PACKAGES := chromium git openssh-client openssh-server xauth xdotool xvfb
GPU_MODULES := torch, h5py, numpy, psutil, rich, pynvml, pytest
BUILD_INPUTS := pyproject.toml $(wildcard setup.py recorder/native/*.[ch])

.PHONY: demo test test-full test-slow test-gpu bench screenshots lint qt packages bytecode

demo: $(VENV)/with-torch qt
	memviewer demo
	@echo "To have memviewer in this shell: . $(VENV)/bin/activate"

test: $(VENV)/with-test qt bytecode
	@sh .ci/system-packages $(TEST_PACKAGES)
	python -m pytest $(PYTEST_ARGS) -m "not full and not slow and not gpu and not sanitize"

test-full: $(VENV)/with-full packages bytecode
	python -m pytest $(PYTEST_ARGS) -m "full and not slow and not gpu and not sanitize"

test-slow: $(VENV)/with-full packages bytecode
	python -m pytest -m slow

# A GPU server has its own build of torch, so its Python is used where it has all that the tests need.
test-gpu: PATH := $(PATH:$(BIN):%=%)
test-gpu:
	@if $(PYTHON) -c "import $(GPU_MODULES)" 2>/dev/null; then $(PYTHON) -m pytest -m gpu tests/gpu; \
	else $(MAKE) $(VENV)/with-test && $(VENV)/bin/python -m pytest -m gpu tests/gpu; fi

bench: $(VENV)/with-full qt bytecode
	@failed=0; for script in tests/benchmarks/bench_*.py; do \
		echo "== $$script"; python $$script || failed=1; done; exit $$failed

screenshots: $(VENV)/with-test qt
	python assets/screenshots.py

lint: $(VENV)/with-lint
	ruff check .
	ruff format --check .
	mypy
	lint-imports

qt:
	@sh .ci/system-packages $(QT_PACKAGES)

packages:
	@sh .ci/system-packages $(QT_PACKAGES) $(TEST_PACKAGES) $(FULL_PACKAGES)

# Tests start hundreds of processes. Under PYTHONDONTWRITEBYTECODE each would compile the source anew.
bytecode: | $(VENV)/pyvenv.cfg
	@$(VENV)/bin/python -m compileall -q memviewer recorder

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

# A stamp for each extra of pyproject.toml. torch comes first, or another package would choose its build.
$(VENV)/with-%: $(BUILD_INPUTS) | $(VENV)/pyvenv.cfg
	$(VENV)/bin/python -c "import torch" 2>/dev/null || $(VENV)/bin/python -m pip install --quiet "$(TORCH)"
	$(VENV)/bin/python -m pip install --quiet --editable ".[$*]"
	@touch $@
