PYTHON ?= python3
# DeepSpeed looks for ninja on the PATH when it compiles an operator.
RUN = PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: demo test quick soak matrix gpu-test lint bench

demo: .venv/ready
	$(RUN) raysplit demo

# A test that timed out while it compiled DeepSpeed's optimizer would leave a lock, and later ones would wait for it.
test: lint
	$(RUN) python -c "from deepspeed.ops.op_builder import CPUAdamBuilder; CPUAdamBuilder().load()"
	$(RUN) pytest -n 2 --dist loadgroup --durations=15

quick: .venv/ready
	$(RUN) pytest -m "not cluster and not slow and not soak" --ignore tests/hf --ignore tests/gpu --ignore tests/end_to_end

soak: .venv/ready
	$(RUN) pytest -n auto --dist loadgroup -m soak

# The oldest and the newest releases that pyproject.toml allows, each in an environment of its own.
MATRIX = tests/hf/test_parity.py tests/hf/test_parallel.py tests/hf/test_checkpoints.py tests/hf/test_upstream.py \
	tests/stream/test_resume.py tests/end_to_end/test_trainers.py
matrix: matrix-oldest matrix-newest

matrix-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet $(if $(filter oldest,$*),-c constraints-oldest.txt,--upgrade --upgrade-strategy eager) \
		-e ".[deepspeed,peft]" aiohttp hypothesis pillow pytest pytest-timeout pytest-xdist
	.venv-$*/bin/pip list 2>/dev/null | grep -E '^(ray|torch|transformers|trl|accelerate|datasets|deepspeed) '
	PATH="$(CURDIR)/.venv-$*/bin:$$PATH" TORCH_EXTENSIONS_DIR="$(CURDIR)/.venv-$*/extensions" pytest $(MATRIX)

# With the machine's own Python and torch. It needs pytest, accelerate, datasets and raysplit's small dependencies.
gpu-test:
	REQUIRE_GPU=1 timeout 480 $(PYTHON) -m pytest -c /dev/null --rootdir . --confcutdir tests/gpu tests/gpu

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
