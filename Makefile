# Each target makes .venv and installs what it needs. Python 3.11 or later and a C++ compiler must be there.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=8

RUNTIME := $(shell find runtime_c -type f -not -path 'runtime_c/tests/*')
C_FILES := $(shell find runtime_c examples benchmarks tests -name '*.[ch]' -o -name '*.cpp')
# Public-domain and CC0 photographs that come with scikit-image.
PHOTOS := astronaut.png coffee.png chelsea.png rocket.jpg hubble_deep_field.jpg

.PHONY: demo test test-c test-processes test-ray test-heavy test-floors test-all simulate soak golden pictures lint format sanitize bench clean

demo: .venv/installed
	$(BIN)/dflowc build examples/photo_stats.py -o build/demo
	cd "$$($(BIN)/python -c 'import skimage.data as data; print(data.__path__[0])')" && \
	  "$(CURDIR)/$(BIN)/dflowc" run "$(CURDIR)/build/demo" -i $(PHOTOS)
	$(BIN)/python examples/prepare_photos.py

test: test-c
	$(PYTEST)

# $(1) is a build folder, and $(2) more arguments for CMake.
define c_tests
	$(BIN)/cmake -S runtime_c -B build/$(1) -G Ninja -DDFLOW_TESTS=ON -DCMAKE_BUILD_TYPE=RelWithDebInfo $(2) --log-level=WARNING
	$(BIN)/cmake --build build/$(1)
	$(BIN)/ctest --test-dir build/$(1) --output-on-failure --parallel 2
endef

test-c: .venv/installed
	$(call c_tests,c)

# The suite again on executors, and on a mixture of executors and threads; and more of what is random.
# Where only one test in so many runs, the commit chooses which; PYTEST_ADDOPTS=--sample=N overrides that.
MIXED_EVERY ?= 1
PROCESS_SEEDS ?= 30
test-processes: .venv/installed
	$(PYTEST) --placement=process
	$(PYTEST) --placement=mixed --every=$(MIXED_EVERY)
	DFLOWC_TEST_SEEDS=0 DFLOWC_TEST_PROCESS_SEEDS=$(PROCESS_SEEDS) $(PYTEST) tests/flow/test_random_graphs.py

# The tests of Ray itself, and then the shared suite on it: one test in RAY_EVERY, since each actor takes a second to start.
RAY_EVERY ?= 1
test-ray: .venv/examples
	tests/isolated $(BIN)/pytest -m ray
	tests/isolated $(BIN)/pytest --placement=ray --every=$(RAY_EVERY)

test-all: test test-heavy

# Downloads models, PyTorch and packages for fresh environments, and needs the programs that .ci/run installs.
test-heavy: .venv/examples
	$(PYTEST) --dist=loadfile -m heavy

# A sample of the tests that uses each dependency, with the lowest versions that pyproject.toml allows.
FLOORS := build/floors
FLOOR_TESTS ?= $(addprefix tests/,cli/test_dependencies.py cli/test_result_folder.py cli/test_cli.py::test_doctor \
  cli/test_cli.py::test_progress_shows_on_a_terminal vision/test_images.py models/test_onnx.py bundle/test_bundle.py \
  compiler/native/test_native.py::test_helpers_closures_tables_and_loops \
  compiler/build/test_build_projects.py::test_a_built_library_takes_its_neighbours_into_a_bundle)
test-floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(PYTHON) tests/floors.py images onnx > $(FLOORS)/pins.txt
	$(FLOORS)/bin/pip install --quiet --no-compile --requirement $(FLOORS)/pins.txt pytest pytest-timeout pytest-xdist
	. $(FLOORS)/bin/activate && pip install --quiet --no-build-isolation --no-deps --editable .
	. $(FLOORS)/bin/activate && env -u DFLOWC_CACHE_DIR pytest --numprocesses=auto --maxprocesses=8 $(FLOOR_TESTS)

SCHEDULES ?= 1000000
FIRST_SEED ?= 0
simulate: .venv/installed
	$(BIN)/cmake -S runtime_c -B build/c -G Ninja -DDFLOW_TESTS=ON -DCMAKE_BUILD_TYPE=RelWithDebInfo --log-level=WARNING
	$(BIN)/cmake --build build/c --target simulate
	build/c/tests/simulate $(SCHEDULES) $(FIRST_SEED)

SOAK_TRANSACTIONS ?= 2000000
soak: .venv/installed
	timeout 3600 $(BIN)/python tests/soak.py $(SOAK_TRANSACTIONS)

golden: .venv/installed
	for example in examples/*.py; do $(BIN)/dflowc build --emit-only "$$example" || exit 1; done

# The README's. Needs Graphviz.
pictures: .venv/installed
	mkdir -p build
	$(BIN)/dflowc show examples/photo_stats.py --format svg > build/photo_stats.svg
	mv build/photo_stats.svg docs/

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/cmake -S runtime_c -B build/strict -G Ninja -DDFLOW_TESTS=ON -DDFLOW_BRIDGE=ON -DCMAKE_BUILD_TYPE=Release \
	  -DCMAKE_COMPILE_WARNING_AS_ERROR=ON -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" --log-level=WARNING
	$(BIN)/cmake --build build/strict
	$(BIN)/python runtime_c/check_layers.py build/strict

format: .venv/installed
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	@$(BIN)/clang-format -i $(C_FILES)

sanitize: .venv/installed
	$(call c_tests,asan,'-DDFLOW_SANITIZE=address;undefined')
	$(call c_tests,tsan,-DDFLOW_SANITIZE=thread)

# BENCH names some of them, such as BENCH="threads frameworks". `serving` needs wrk.
bench: .venv/examples build/peers
	$(BIN)/pip install --quiet av jax matplotlib numba
	PEER_PYTHON=build/peers/bin/python $(BIN)/python benchmarks $(BENCH)

build/peers:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet dora-rs dora-rs-cli holoscan-cu12 nvidia-cuda-runtime-cu12 \
	  mosec litserve fastapi 'uvicorn[standard]' msgspec onnxruntime 'tokenizers==1.*' || { rm -r $@; false; }

clean:
	rm -rf .venv build dist

.venv/installed: pyproject.toml $(RUNTIME)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

.venv/examples: .venv/installed
	$(BIN)/pip install --quiet huggingface-hub safetensors selenium ray 'tokenizers==1.*' torch==2.13.0
	touch $@
