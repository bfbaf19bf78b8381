PYTHON ?= python3
MODEL ?= transformer
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test test-slow test-heavy test-devices test-installs test-lowest lint docs bench pretrained

demo: $(INSTALLED)
	$(BIN)/lightning-models fit --config $(MODEL)/demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 -q --disable-warnings -m "not (slow or heavy or hardware)" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -q -m "slow and not (heavy or hardware)" $(ARGS)

test-heavy:
	PYTHON=$(PYTHON) .ci/newest $(ARGS)

test-devices: $(INSTALLED)
	$(BIN)/pytest -m hardware $(ARGS)

test-installs: $(INSTALLED)
	.ci/installs

test-lowest: $(INSTALLED)
	.ci/lowest $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pages keep their places in the repository, so that one link serves both there and on the site.
docs: $(INSTALLED)
	rm -rf .pages_cache && mkdir .pages_cache
	tar cf - *.md LICENSE docs examples lightning_models/pretrained/*/*/*.md datamodules/*/*.txt | tar xf - -C .pages_cache
	$(BIN)/mkdocs build --strict

bench: $(INSTALLED)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python -m benchmarks $(ARGS)

pretrained: $(INSTALLED)
	$(BIN)/python -m benchmarks.pretrained $(RECIPE) $(DIR) $(RUN)

# Torch is named with its exact version, so that pip does not fetch a newer one first.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt $$(grep '^torch==' constraints.txt) --editable '.[dev]'
	touch $@
