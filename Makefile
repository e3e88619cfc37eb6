# Any Python 3.8 or later. It only runs uv, which finds or downloads the others.
PYTHON ?= python3
UV_VERSION := 0.13.15
UV := .venv-uv/bin/uv
BIN := .venv/bin
# uv does not read pip's settings; a folder of local wheels is passed on.
INSTALL := $(UV) pip install --quiet $(addprefix --find-links ,$(PIP_FIND_LINKS))
TORCH_WHEEL := $(firstword $(wildcard $(addsuffix /torch-*cpu-cp311-*.whl,$(PIP_FIND_LINKS))))
PROTOS := $(wildcard protos/replaysvc/wire/generated/*.proto)
PROTO_OUT ?= .
# Tests start hundreds of processes, and without a cache each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: image-test demo test test-slow test-newest lint bench bench-start protos check-protos pins

demo: .venv-base/base.stamp
	@.venv-base/bin/replaysvc demo

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 3 --dist loadfile -m "not slow"

test-slow: .venv/dev.stamp .venv-newest/newest.stamp
	REPLAYSVC_TEST_EXAMPLES=240 $(BIN)/pytest -q -m "slow or hypothesis" --timeout 900
	.venv-newest/bin/pytest -q -m "slow and not reverb" tests/server/install/test_install.py $(addprefix tests/,batches gym)
	$(NEWEST_TESTS) $(addprefix tests/,adders batches buffer columns datasets gym watching wire test_weights.py) \
		$(addprefix tests/server/,test_embedded.py storage/test_journal.py storage/test_step_log.py watching)

# On the newest libraries, without dm-reverb: servers run on the engine that is installed here.
NEWEST_TESTS := .venv-newest/bin/pytest -q -n 3 --dist loadfile -m "not slow and not reverb"
test-newest: .venv-newest/newest.stamp
	.venv-newest/bin/replaysvc install-engine
	$(NEWEST_TESTS) tests/formats tests/buffer/test_draws.py \
		$(addprefix tests/server/,test_engine.py install/test_install.py) \
		$(addprefix tests/,datasets/step_tables/test_everywhere.py gym/test_record.py)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# The time from before `import replaysvc` until a server serves: once with no engine, then with it.
bench-start: .venv-base/base.stamp
	@export REPLAYSVC_ENGINE_DIR=$$(mktemp -d) && trap 'rm -r "$$REPLAYSVC_ENGINE_DIR"' EXIT && \
	for start in first later later later; do \
		.venv-base/bin/python -c "import time; began = time.monotonic(); import replaysvc; \
			replaysvc.serve('examples/replay.yaml'); \
			print(f'$$start start: {time.monotonic() - began:.2f} s')" || exit; \
	done && du -s --si "$$REPLAYSVC_ENGINE_DIR"

image-test: .venv-base/base.stamp
	PYTHON=.venv-base/bin/python docker/image-test

protos: .venv/dev.stamp
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) $(PROTOS)

check-protos: .venv/dev.stamp
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s protos PROTO_OUT=$$fresh && \
		diff -r -x __init__.py -x __pycache__ $$fresh/replaysvc/wire/generated replaysvc/wire/generated

COMPILE := $(UV) pip compile --quiet --no-annotate --no-header
pins: $(UV)
	$(COMPILE) pyproject.toml --extra server --python-version 3.11 -o requirements/server.txt
	$(COMPILE) pyproject.toml --universal --python-version 3.10 -o requirements/base.txt
	$(COMPILE) pyproject.toml -c requirements/server.txt --python-version 3.11 -o requirements/image.txt
	printf 'dm-reverb==0.14.0\ntensorflow-cpu==2.15.1\n' | \
		$(COMPILE) - --no-deps --generate-hashes --python-version 3.11 -o replaysvc/server/install/pins.txt
	echo hatchling | $(COMPILE) - --python-version 3.11 -o requirements/image.build.txt
	$(COMPILE) requirements/dev.in --python-version 3.11 -o requirements/dev.txt
	echo stable-baselines3 | $(COMPILE) - --no-deps --python-version 3.11 -o requirements/sb3.txt
	$(COMPILE) requirements/bench.in --no-deps --python-version 3.11 -o requirements/bench.txt
	$(COMPILE) pyproject.toml requirements/newest.in --python "$$(.ci/find-python 3.13)" -o requirements/newest.txt

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

.venv-base/base.stamp: pyproject.toml requirements/base.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python '>=3.10' .venv-base
	$(INSTALL) --python .venv-base -r requirements/base.txt -e .
	@touch $@

# The tests compare with stock Reverb and Acme, which need Python 3.11.
.venv/server.stamp: pyproject.toml requirements/server.txt | $(UV)
	test -x $(BIN)/python || $(UV) venv --quiet --python "$$(.ci/find-python 3.11)" .venv
	$(INSTALL) --python .venv -r requirements/server.txt -e .
	@touch $@

.venv/dev.stamp: .venv/server.stamp requirements/dev.txt requirements/no-deps.txt requirements/sb3.txt
	$(INSTALL) --python .venv -r requirements/server.txt -r requirements/dev.txt
	$(INSTALL) --python .venv --no-deps -r requirements/no-deps.txt
	$(if $(TORCH_WHEEL),$(INSTALL) --python .venv -c requirements/server.txt -c requirements/dev.txt \
		$(TORCH_WHEEL) -r requirements/sb3.txt)
	@touch $@

.venv/bench.stamp: .venv/dev.stamp requirements/bench.txt
	$(INSTALL) --python .venv -c requirements/server.txt -r requirements/bench.txt
	@touch $@

.venv-newest/newest.stamp: pyproject.toml requirements/newest.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$(.ci/find-python 3.13)" .venv-newest
	$(INSTALL) --python .venv-newest -r requirements/newest.txt -e .
	@touch $@
