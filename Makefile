# TFX 1.17 and later need glibc 2.39. Below that, Python 3.10 selects TFX 1.16.
GLIBC_MINOR := $(shell getconf GNU_LIBC_VERSION | cut -d. -f2)
PYTHON ?= $(shell [ "$(GLIBC_MINOR)" -ge 39 ] && echo '>=3.11,<3.14' || echo 3.10)
# pyenv hides the Pythons that are not selected.
export PYENV_VERSION := $(shell pyenv versions --bare 2>/dev/null | grep -E '^3\.1[0-3]\.[0-9]+$$' | paste -sd:)
export UV := $(or $(shell command -v uv),$(CURDIR)/.tools/bin/uv)
BIN := .venv/bin
WORKERS ?= --numprocesses 2 --dist loadfile
DATA ?= ../shared/data
REPEATS ?= 3

.PHONY: setup demo test test-slow lint docs bench

setup: $(UV)
	"$(UV)" sync --frozen --extra pipeline --python '$(PYTHON)' $(SYNC_FLAGS)

$(CURDIR)/.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet uv

demo: setup
	$(BIN)/fmzoo demo

test: setup
	$(BIN)/pytest $(WORKERS) -m 'not slow'

test-slow: setup
	$(BIN)/pytest $(WORKERS) -m slow

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The API reference covers the import paths that the manual shows.
API_MODULES := fmzoo fmzoo.demo fmzoo.models fmzoo.models.gbfm.boosting fmzoo.models.training.arrays \
	fmzoo.models.training.hardware fmzoo.models.training.rows fmzoo.pipeline fmzoo.pipeline.components fmzoo.serving \
	fmzoo.transform.graph

docs: setup
	$(BIN)/pdoc --docformat google --output-directory site $(API_MODULES)

bench: setup .venv-peers/installed
	$(BIN)/python benchmarks/run.py --data $(DATA) --repeats $(REPEATS) $(ONLY)

# myFM's wheel for later Pythons does not import.
.venv-peers/installed: benchmarks/peers.txt | setup
	"$(UV)" venv --clear --seed --python 3.11 .venv-peers
	.venv-peers/bin/pip install --quiet -r $<
	touch $@
