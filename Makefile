PYTHON ?= python3
# DeepSpeed looks for ninja on the PATH when it compiles an operator.
RUN = PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: demo test quick soak matrix gpu-test lint bench

demo: .venv/ready
	$(RUN) raysplit demo

# A test that timed out while it compiled DeepSpeed's optimizer would leave a lock, and later ones would wait for it.
test: lint
	$(RUN) python -c "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
	$(RUN) pytest -n logical --maxprocesses 16 --dist loadgroup --durations=15

quick: .venv/ready
	$(RUN) pytest -m "not cluster and not slow and not soak" --ignore tests/gpu --ignore tests/end_to_end

soak: .venv/ready
	$(RUN) pytest -n auto --dist loadgroup -m soak

# The oldest and the newest releases that pyproject.toml allows, each in an environment of its own. It needs micromamba.
matrix:
	.ci/matrix oldest
	.ci/matrix newest

# With the machine's own Python and torch. It needs pytest, accelerate, datasets and raysplit's small dependencies.
gpu-test:
	REQUIRE_GPU=1 timeout 1800 $(PYTHON) -m pytest -q --tb=short -W ignore -c /dev/null --rootdir . --confcutdir tests/gpu tests/gpu

lint: .venv/ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

bench: .venv/ready
	.venv/bin/pip install --quiet -c constraints.txt -e ".[bench]"
	$(RUN) python -m benchmarks

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet -c constraints.txt -e ".[deepspeed,dev]"
	touch $@
