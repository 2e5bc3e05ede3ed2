PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo install test test-slow test-gpu lint constraints

demo: install
	$(BIN)/python src/train.py experiment=qtransformer

install: .venv/installed

test: install
	$(BIN)/pytest -n 2 --dist loadfile -o faulthandler_timeout=600

test-slow: install
	$(BIN)/pytest -n 2 -m slow

test-gpu: install
	$(BIN)/python benchmarks/gpu.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# After an upgrade that passes the tests: pin what is installed now.
constraints:
	{ echo '# The versions that the tests pass with. `make constraints` writes this file.'; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//'; } > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[mujoco,dmc,atari,procgen,robotics,box2d,arrow,tensorboard,onnx,text,dev]"
	@# Meta-World pins a MuJoCo that dm_control has left behind, and runs on the current one too.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps metaworld
	@# timm needs torchvision, which breaks other imports unless it was built for this very torch. The timm extra adds it.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps timm
	@# The tests check the report against rliable's metrics, which need none of its plotting packages.
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps rliable
	@# Unlike pip, this compiles on every core. Some packages ship files that are not meant to compile.
	$(BIN)/python -m compileall -qq -j 0 -x '/tests?/' .venv/lib 2>/dev/null || true
	touch $@
