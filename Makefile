PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8000
WHEELS ?= dist
BIN := .venv/bin
PACKAGES := core conformance $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))

.PHONY: install serve test test-slow lint docs dist gpu-check

install: .venv/installed

.venv/installed: pyproject.toml $(PACKAGES:%=%/pyproject.toml) tests/requirements-no-deps.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group dev $(PACKAGES:%=--editable %)
	$(BIN)/pip install --quiet --no-deps --requirement tests/requirements-no-deps.txt
	touch $@

serve: install
	exec $(BIN)/mortice serve "$(MODEL)" --port $(PORT) $(FLAGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two workers share the cores, so their idle threads must not spin. Files go in their own order, which ends on short ones.
test: lint
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder --quiet

test-slow: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -m slow --quiet

docs: install
	$(BIN)/python tools/generate_docs.py

dist: install
	rm -rf dist
	for package in . $(PACKAGES); do MORTICE_RELEASE=1 $(BIN)/python -m build --wheel --no-isolation --outdir dist $$package || exit; done

# On a machine with no network: WHEELS holds `make dist`'s wheels, and those that the machine lacks.
gpu-check:
	$(if $(wildcard $(WHEELS)/*.whl),,$(error WHEELS=$(WHEELS) holds no wheels; `make dist` builds them))
	rm -rf .gpu-site
	$(PYTHON) -m pip install --quiet --no-index --no-deps --target .gpu-site $(WHEELS)/*.whl
	PATH="$(CURDIR)/.gpu-site/bin:$$PATH" PYTHONPATH="$(CURDIR)/.gpu-site$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) tools/gpu_check.py $(PARTS)
