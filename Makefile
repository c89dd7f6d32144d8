PYTHON ?= python3
# DeepSpeed looks for ninja on the PATH when it compiles an operator.
RUN = PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: demo test quick soak gpu-test lint bench

demo: .venv/ready
	$(RUN) raysplit demo

test: lint
	$(RUN) pytest --durations=15

quick: .venv/ready
	$(RUN) pytest -m "not cluster and not soak"

soak: .venv/ready
	$(RUN) pytest -m soak

# With the machine's own Python and torch. It needs pytest, accelerate, datasets and raysplit's small dependencies.
gpu-test:
	REQUIRE_GPU=1 timeout 480 $(PYTHON) -m pytest -c /dev/null --rootdir . --noconftest tests/gpu

lint: .venv/ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: .venv/ready
	$(RUN) python -m benchmarks

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e ".[deepspeed,dev]"
	touch $@
