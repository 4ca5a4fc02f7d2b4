PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-large test-clients test-install fuzz lint benchmark

serve: .venv/installed
	$(BIN)/lastword serve $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

test-large: .venv/installed-dev
	$(BIN)/pytest -m large $(ARGS)

test-clients: .venv/installed-clients tests/vercel/node_modules
	$(BIN)/pytest -m clients $(ARGS)

test-install: .venv/installed-dev
	$(BIN)/pytest -m install $(ARGS)

fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet atheris
	for target in stream markers; do $(BIN)/python -m tests.fuzz $$target $(ARGS) || exit; done

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.engine $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

# The tests read trl's chat templates as data, and need none of its dependencies.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps trl==1.21.0
	touch $@ .venv/installed

.venv/installed-clients: .venv/installed-dev
	$(BIN)/pip install --quiet --editable '.[dev,clients]'
	touch $@

tests/vercel/node_modules: tests/vercel/package.json
	npm install --prefix tests/vercel --silent --no-package-lock --ignore-scripts
	touch $@
