PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -q -c constraints.txt

.PHONY: demo test interop lint programs bench drill simulate model fuzz

demo: .venv/installed
	$(BIN)/python -m tools.example_data build/example
	$(BIN)/shoal ab build/example/assignments.csv build/example/events.csv --unit user_id \
	    --metric 'revenue=sum(amount)' --metric "bought=count(*) filter (where event = 'purchase') > 0" \
	    --metric "errors=count(*) filter (where event = 'error')" \
	    --primary revenue --guardrail errors --lower-is-better errors --margin 10% \
	    --html build/example/readout.html
	@echo "The readout is in build/example/readout.html"

# Tests start hundreds of processes. Where Python may not write bytecode, each would compile the source again.
test: .venv/dev-installed programs
	$(BIN)/python -m compileall -q shoal editlog catalog recovery capacity tools
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal -m 'not long and not interop' $(OPTIONS)

interop: .venv/dev-installed
	tools/install_programs.sh interop
	$(BIN)/pytest -q -m interop $(OPTIONS)

# The long run of the model test. OPTIONS=--help lists its options.
model: .venv/dev-installed
	$(BIN)/python -m tests.model $(OPTIONS)

programs:
	tools/install_programs.sh

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-ab

# ab, aa, programme, sql, tpch, catalog, capacity, server, cluster, flood, report, store, upserts, kafka, lake, search or release
bench-%: .venv/bench-installed
	$(BIN)/python -m tools.bench_$* $(OPTIONS)

simulate: .venv/dev-installed
	$(BIN)/python -m tools.simulate_cluster

# Each parser for ten minutes. OPTIONS=--help lists its options.
fuzz: .venv/dev-installed
	$(BIN)/python -m tests.fuzz $(OPTIONS)

# The tests that are marked long have more seeds, and show that each drill can fail.
drill: .venv/dev-installed programs
	$(BIN)/pytest -q -m long
	$(BIN)/shoal drill --faults 20000
	$(BIN)/shoal drill --tasks 1000
	$(BIN)/shoal drill --cluster --failovers 100
	$(BIN)/shoal drill --lost-logs 30
	$(BIN)/shoal drill --store 30
	$(BIN)/shoal drill --kafka 1000

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) pip
	$(PIP) -e .
	touch $@

# pydoris's Stream Load client needs only requests; the rest of it needs a compiler and MySQL's headers.
.venv/dev-installed: .venv/installed
	$(PIP) -e '.[all]' --group dev
	$(PIP) --no-deps pydoris
	touch $@

.venv/bench-installed: .venv/dev-installed
	$(PIP) --group bench
	touch $@
