PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench bench-ab bench-catalog bench-capacity drill

demo: .venv/installed
	$(BIN)/python -m tools.example_data build/example
	$(BIN)/shoal ab build/example/assignments.csv build/example/purchases.csv --unit user_id --group variant \
	    --metric 'revenue=sum(amount)' --metric 'bought=count(*) > 0' --metric 'basket=ratio(sum(amount), count(*))'

test: .venv/installed
	$(BIN)/pytest -q -n auto --maxprocesses 4

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: bench-ab

bench-catalog: .venv/bench-installed
	$(BIN)/python -m tools.bench_catalog $(OPTIONS)

bench-capacity: .venv/installed
	$(BIN)/python -m tools.bench_capacity $(OPTIONS)

drill: .venv/installed
	$(BIN)/shoal drill --faults 10000 $(OPTIONS)

bench-ab: .venv/bench-installed
	$(BIN)/python -m tools.bench_ab $(OPTIONS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt pip
	$(BIN)/python -m pip install -q -c constraints.txt -e . --group dev
	touch $@

.venv/bench-installed: .venv/installed
	$(BIN)/python -m pip install -q -c constraints.txt --group bench
	touch $@
