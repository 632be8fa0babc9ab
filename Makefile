# uv comes from PATH, or else is installed into .tools on first use.
UV := $(or $(shell command -v uv),.tools/uv/bin/uv)
RUN := $(UV) run --locked --all-extras

.PHONY: demo install test lint docs wheel

# The demo imports a small part of what is installed, so compiling all of it first would only delay it.
demo: $(UV)
	$(UV) run --locked --no-dev --no-compile-bytecode sluiceway demo $(ARGS)

install: $(UV)
	$(UV) sync --locked --all-extras

test: $(UV)
	$(RUN) pytest -n 2 --dist worksteal $(ARGS)

lint: $(UV)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

docs: $(UV)
	$(RUN) python -m docs.generate

wheel: $(UV)
	$(UV) build --clear

.tools/uv/bin/uv:
	python3 -m pip install --quiet --disable-pip-version-check --target .tools/uv uv
