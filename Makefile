PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint requirements.lock --build-constraint requirements.lock
COMPILE := $(BIN)/uv pip compile --quiet --universal --no-header --no-annotate
# ONNX Runtime has no build for Python 3.15, so that benchmark peer has an environment of its own.
ONNX_PYTHON ?= python3.14

.PHONY: run page test lint bench gpu voices lock upgrade

run: page .venv/.serving
	$(BIN)/playground serve $(ARGS)

# Installs the npm packages if they are outdated, and bundles static/ into static/dist/.
page:
	@command -v npm >/dev/null || { echo 'Bundling the page needs Node.js 26 and npm.'; exit 1; }
	@npm run --silent build

test: page .venv/.developing .venv/.browser .venv/.firefox .venv/.nginx
	npm test --silent
	@# The tests start many Python processes, so enable the bytecode cache. The third worker
	@# keeps two cores busy while another blocks on a timer, a browser or disk I/O.
	PYTHONDONTWRITEBYTECODE= OMP_NUM_THREADS=1 \
		$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: page .venv/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npm run --silent check

bench: .venv/.benchmarking .venv/onnxruntime/.installed
	$(BIN)/python -m benchmarks $(ARGS)

# The conformance suite and the benchmark, on a machine with a CUDA GPU.
gpu: .venv/.developing
	$(BIN)/pytest tests/backends/test_conformance.py tests/backends/test_torch_serving.py
	$(BIN)/python -m benchmarks.gpu $(ARGS)

voices: .venv/.developing
	$(BIN)/python voices/train.py $(CORPUS) $(ARGS)

# After an edit of pyproject.toml. Versions that are already locked stay the same.
lock: .venv/.locking
	$(COMPILE) $(ARGS) pyproject.toml --all-extras --output-file requirements.lock
	$(COMPILE) $(ARGS) benchmarks/onnxruntime.in --python-version 3.14 --output-file benchmarks/onnxruntime.lock

# Locks the latest releases that pyproject.toml and package.json allow, and tests them.
upgrade:
	$(MAKE) lock ARGS=--upgrade
	npm update --save
	$(MAKE) lint test

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serving: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.developing: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --editable '.[train,hub,words,dev]'
	touch $@ .venv/.serving

.venv/.benchmarking: .venv/.developing
	$(INSTALL) --editable '.[bench]'
	touch $@

.venv/.locking: | $(BIN)/python
	$(INSTALL) uv
	touch $@

.venv/onnxruntime/.installed: benchmarks/onnxruntime.lock | $(BIN)/python
	$(ONNX_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --requirement $<
	touch $@

# Debian's headless Chromium, which is twice as fast, then the system's, then Playwright's own.
.venv/.browser: | .venv/.developing
	command -v chromium-headless-shell \
		|| (apt-get update -qq && apt-get install -qq -y chromium-headless-shell) \
		|| command -v chromium || $(BIN)/playwright install chromium
	touch $@

.venv/.firefox: | $(BIN)/python
	command -v firefox-esr || command -v firefox \
		|| (apt-get update -qq && apt-get install -qq -y firefox-esr)
	touch $@

# Without it, the one test that needs it is skipped, except in CI.
.venv/.nginx: | $(BIN)/python
	command -v nginx || (apt-get update -qq && apt-get install -qq -y nginx-light) || true
	touch $@
