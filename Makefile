PYTHON ?= python3
BIN := .venv/bin
# uv is quicker than pip, so it installs if you have it. `make UV= demo` uses pip, and so pip's own settings.
UV ?= $(shell command -v uv)
INSTALL := $(if $(UV),$(UV) pip install --python $(BIN)/python,$(BIN)/pip install --no-compile) --quiet --constraint constraints.txt
# Without root, scripts/system-libraries unpacks what the system lacks into .venv.
TEST := LD_LIBRARY_PATH="$(CURDIR)/.venv/system-libraries$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH}" $(BIN)/pytest -n 2

.PHONY: demo install system-libraries test test-slow test-gpu lint docs notebook constraints

demo: .venv/core
	$(BIN)/python src/train.py experiment=qtransformer
	@echo
	@echo 'What to try next, after `source .venv/bin/activate`:'
	@echo '  voltrl train experiment=qtransformer_bc    the same data with plain cloning, which mostly falls'
	@echo '  voltrl report runs=runs out=report         both runs side by side, in report/index.html'
	@echo '  voltrl                                     every command and experiment'
	@echo 'docs/tutorial.md goes on to your own environment and your own loss.'

install: .venv/installed

system-libraries:
	scripts/system-libraries --sudo

test: install .venv/looked-for-libraries
	$(TEST) --dist worksteal -o faulthandler_timeout=600

test-slow: install .venv/looked-for-libraries
	$(TEST) -m slow --maxschedchunk 1

test-gpu: install
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/with-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	@echo 'Read and search it with: $(BIN)/python -m http.server --bind 127.0.0.1 --directory site'

notebook: .venv/with-notebook
	$(BIN)/jupyter lab notebooks

# After an upgrade that passes the tests: pin what is installed now. Each build of torch chooses its own GPU libraries.
constraints: install .venv/with-notebook
	{ echo '# The versions that the tests pass with. `make constraints` writes this file.'; \
	  $(BIN)/pip freeze --exclude-editable | sed -E '/^(nvidia-|cuda-|triton=)/d; s/\+[a-z0-9.]*$$//'; } > constraints.txt

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

.venv/with-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[$*]"
	touch $@

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[dmc-needs,atari,procgen,robotics,arrow,zarr,tensorboard,onnx,text,docs,dev]"
	@# dm_control asks for labmaze, which our tasks do not use, and which Python 3.13 and later cannot install. OGBench asks for dm_control.
	@# Meta-World pins a MuJoCo that dm_control has left behind, and runs on the current one too.
	@# timm needs torchvision, which breaks other imports unless it was built for this very torch. The timm extra adds it.
	@# The tests check the report against rliable's metrics, which need none of its plotting packages.
	$(INSTALL) --no-deps dm_control ogbench metaworld timm rliable
	@# Unlike pip, this compiles on every core. Some packages ship files that are not meant to compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib src 2>/dev/null || true
	touch $@ .venv/core .venv/with-docs

.venv/looked-for-libraries: scripts/system-libraries | $(BIN)/pip
	scripts/system-libraries || echo 'Going on without them. The tests that need them will be skipped.'
	touch $@
