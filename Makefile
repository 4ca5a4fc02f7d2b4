PYTHON ?= python3
BIN := .venv/bin

.PHONY: serve test test-large test-clients test-install test-arm fuzz lint benchmark

serve: .venv/installed
	$(BIN)/lastword serve $(ARGS)

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

test-large: .venv/installed-dev
	$(BIN)/pytest -m large $(ARGS)

test-clients: .venv/installed-clients tests/vercel/node_modules
	$(BIN)/pytest -m clients $(ARGS)

test-install: .venv/installed-dev
	$(BIN)/pytest -m install $(ARGS)

test-arm: .venv/installed-dev .venv/arm/installed
	$(BIN)/pytest -m arm $(ARGS)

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

# An Arm Python and C library from conda-forge, and the Arm wheels of this package's dependencies.
.venv/arm/installed: pyproject.toml | $(BIN)/pip
	rm -rf .venv/arm
	CONDA_OVERRIDE_GLIBC=2.34 micromamba create --quiet --yes --no-pyc --prefix $(CURDIR)/.venv/arm \
		--channel conda-forge --platform linux-aarch64 python=3.11 sysroot_linux-aarch64=2.34 libstdcxx
	$(BIN)/pip install --quiet --no-compile --target .venv/arm/lib/python3.11/site-packages \
		--python-version 3.11 --only-binary :all: --platform manylinux2014_aarch64 \
		$(foreach glibc,$(shell seq 17 34),--platform manylinux_2_$(glibc)_aarch64) . pytest pytest-timeout
	touch $@

tests/vercel/node_modules: tests/vercel/package.json
	npm install --prefix tests/vercel --silent --no-package-lock --ignore-scripts
	touch $@
