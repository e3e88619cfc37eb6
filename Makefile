PYTHON ?= python3.11
UV_VERSION := 0.13.15
BIN := .venv/bin
# uv does not read pip's settings; a folder of local wheels is passed on.
INSTALL := $(BIN)/uv pip install --quiet $(addprefix --find-links ,$(PIP_FIND_LINKS))
TORCH_WHEEL := $(firstword $(wildcard $(addsuffix /torch-*cpu-cp311-*.whl,$(PIP_FIND_LINKS))))
PROTOS := $(wildcard protos/replaysvc/wire/generated/*.proto)
PROTO_OUT ?= .
# Tests start hundreds of processes, and without a cache each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: image-test demo test test-slow test-newest lint bench protos check-protos pins

demo: .venv/server.stamp
	@$(BIN)/replaysvc demo

test: .venv/dev.stamp
	$(BIN)/pytest -q -n 3 --dist loadfile -m "not slow"

test-slow: .venv/dev.stamp
	$(BIN)/pytest -q -m slow

# The client on the newest libraries, without dm-reverb. Its servers start from .venv.
test-newest: .venv/server.stamp .venv-newest/newest.stamp
	REPLAYSVC_TEST_SERVER_PYTHON=$(abspath $(BIN)/python) \
		.venv-newest/bin/pytest -q -n 3 --dist loadfile -m "not slow and not reverb" tests/adders tests/datasets tests/gym tests/wire

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

image-test: .venv/server.stamp
	docker/image-test

protos: .venv/dev.stamp
	$(BIN)/python -m grpc_tools.protoc -I protos --python_out=$(PROTO_OUT) --pyi_out=$(PROTO_OUT) $(PROTOS)

check-protos: .venv/dev.stamp
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s protos PROTO_OUT=$$fresh && \
		diff -r -x __init__.py -x __pycache__ $$fresh/replaysvc/wire/generated replaysvc/wire/generated

COMPILE := $(BIN)/uv pip compile --quiet --no-annotate --no-header
pins: $(BIN)/uv
	$(COMPILE) pyproject.toml --extra server --python-version 3.11 -o requirements/server.txt
	$(COMPILE) pyproject.toml requirements/image.in --no-emit-package libclang --python-version 3.11 -o requirements/image.txt
	echo hatchling | $(COMPILE) - --python-version 3.11 -o requirements/image.build.txt
	$(COMPILE) requirements/dev.in --python-version 3.11 -o requirements/dev.txt
	$(COMPILE) pyproject.toml requirements/newest.in --python "$$(.ci/find-python 3.13)" -o requirements/newest.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

.venv/server.stamp: pyproject.toml requirements/server.txt | $(BIN)/uv
	$(INSTALL) --python .venv -r requirements/server.txt -e .
	@touch $@

.venv/dev.stamp: .venv/server.stamp requirements/dev.txt requirements/no-deps.txt
	$(INSTALL) --python .venv -r requirements/server.txt -r requirements/dev.txt
	$(INSTALL) --python .venv --no-deps -r requirements/no-deps.txt
	$(if $(TORCH_WHEEL),$(INSTALL) --python .venv -c requirements/server.txt $(TORCH_WHEEL))
	@touch $@

.venv-newest/newest.stamp: pyproject.toml requirements/newest.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python "$$(.ci/find-python 3.13)" .venv-newest
	$(INSTALL) --python .venv-newest -r requirements/newest.txt -e .
	@touch $@
