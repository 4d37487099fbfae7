# Every target does its own set-up, and repeats only what has changed. PYTHON is the interpreter for a new .venv.
PYTHON ?= python3

VENV := $(CURDIR)/.venv
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_GENERATOR := Ninja

# With paths taken relative to the checkout, all clones share what ccache holds.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_NOHASHDIR := 1

REQUIRE := PYTHON=$(PYTHON) tools/require-packages
LIBRARIES := llvm-dev nlohmann-json3-dev libminizip-dev
PIP_WHEEL := .venv/bin/python -m pip wheel . --no-deps --no-build-isolation -v
SANITIZE := -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -D_GLIBCXX_ASSERTIONS
# Most of the time for a file goes into the standard headers, so the checking builds compile each folder as one unit.
UNITY := -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0
CPP_FILES = $(shell find include src tests examples -name '*.cpp' -o -name '*.h')

# The C++ tests run without PyTorch, so they are told where its wheels keep NVRTC.
NVIDIA_LIBRARIES = $(shell printf '%s:' $(VENV)/lib/python*/site-packages/nvidia/*/lib)
CTEST = LD_LIBRARY_PATH=$(NVIDIA_LIBRARIES)$(LD_LIBRARY_PATH) ctest --output-on-failure --no-tests=error -j $(shell nproc)

DEVICE ?= $(shell .venv/bin/python -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')

.PHONY: demo wheel local-wheel install test test-cpp test-sanitized test-threads test-python test-opinfo test-aarch64
.PHONY: fuzz bench lint format clean
.NOTPARALLEL:

demo: .venv/.has-run install
	.venv/bin/python examples/demo.py

# For any Linux with glibc 2.28 or newer. conda-forge's compiler and LLVM are built for that.
PORTABLE := $(CURDIR)/build/portable
PORTABLE_TOOL := $(PORTABLE)/tools/bin/x86_64-conda-linux-gnu
wheel: .venv/.has-build .venv/.has-wheel $(PORTABLE_TOOL)-g++
	@$(REQUIRE) nlohmann-json3-dev libminizip-dev python3-dev
	rm -f $(PORTABLE)/fusile-*.whl dist/fusile-*.whl
	CC=$(PORTABLE_TOOL)-gcc CXX=$(PORTABLE_TOOL)-g++ CXXFLAGS='-idirafter /usr/include' LDFLAGS=-static-libstdc++ \
	  $(PIP_WHEEL) --wheel-dir $(PORTABLE) -C build-dir=$(PORTABLE)/build -C cmake.define.CMAKE_PREFIX_PATH='$(PORTABLE)/tools' \
	  -C cmake.define.LLVM_CONFIG=$(PORTABLE)/tools/bin/llvm-config -C cmake.define.CMAKE_LIBRARY_ARCHITECTURE=x86_64-linux-gnu
	auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --wheel-dir dist $(PORTABLE)/fusile-*.whl

$(PORTABLE_TOOL)-g++:
	@command -v micromamba > /dev/null || { echo "make wheel needs micromamba. For this machine alone: pip wheel ." >&2; exit 1; }
	micromamba create --yes --prefix $(PORTABLE)/tools --override-channels --channel conda-forge \
	  gxx_linux-64=14 sysroot_linux-64=2.28 llvmdev=19 zlib zstd

local-wheel: .venv/.has-build
	@$(REQUIRE) g++ $(LIBRARIES) python3-dev
	rm -f build/fusile-*.whl
	$(PIP_WHEEL) --wheel-dir build -C build-dir=build/release

# What the demo, the tests and the benchmarks run is a wheel.
install: .venv/.has-run local-wheel
	.venv/bin/python -m pip install --quiet --force-reinstall --no-deps build/fusile-*.whl

test: test-cpp test-sanitized test-threads test-python

# The tests join the wheel's build folder, so the compiler is built once for both.
test-cpp: .venv/.has-run local-wheel
	@$(REQUIRE) libgtest-dev libgmock-dev
	cmake -B build/release -DFUSILE_TESTS=ON
	cmake --build build/release
	$(CTEST) --test-dir build/release

test-sanitized: .venv/.has-run .venv/.has-build
	@$(REQUIRE) g++ $(LIBRARIES) libgtest-dev libgmock-dev
	cmake -B build/sanitized $(UNITY) -DFUSILE_TESTS=ON -DCMAKE_CXX_FLAGS='$(SANITIZE)'
	cmake --build build/sanitized
	$(CTEST) --test-dir build/sanitized

test-threads: .venv/.has-build
	@$(REQUIRE) g++ $(LIBRARIES) libgtest-dev libgmock-dev
	cmake -B build/threads $(UNITY) -DFUSILE_TESTS=ON -DCMAKE_CXX_FLAGS=-fsanitize=thread
	cmake --build build/threads --target runtime_tests
	FUSILE_CACHE_MB=0 build/threads/tests/cpp/runtime_tests --gtest_brief=1

test-python: .venv/.has-dev install
	@$(REQUIRE) chromium
	OMP_WAIT_POLICY=passive .venv/bin/python -m pytest --numprocesses 2 --dist loadfile

# All of PyTorch's OpInfo database, where test-python runs a sample. The results become docs/reference/operators.md.
test-opinfo: .venv/.has-dev install
	rm -f build/opinfo.jsonl
	.venv/bin/python tests/python/support/opinfo.py build/opinfo.jsonl; status=$$?; \
	.venv/bin/python tools/document_operators.py build/opinfo.jsonl > docs/reference/operators.md && exit $$status
	.venv/bin/python tests/python/support/sweep.py --jobs $(shell nproc) --values dtypes numbers

# The compiler and the runtime, built for AArch64 and run under qemu.
test-aarch64: .venv/.has-build
	@$(REQUIRE) $(LIBRARIES) g++-aarch64-linux-gnu qemu-user
	test -d build/aarch64-root/usr || tools/unpack-aarch64 build/aarch64-root \
	  libllvm19 libgtest-dev libgmock-dev libminizip-dev nlohmann-json3-dev zlib1g-dev
	cmake -B build/aarch64 $(UNITY) --toolchain cmake/aarch64.cmake -DFUSILE_TESTS=ON -DCMAKE_CXX_FLAGS=-O1
	cmake --build build/aarch64 --target model_tests programs_tests
	GTEST_FILTER='Model.*:*OnTheCpu*:*/0' $(CTEST) --test-dir build/aarch64 --tests-regex '^(model|programs)$$'

# What they find is left in build/fuzz. FUZZ_SECONDS bounds each one's run.
FUZZ_SECONDS ?= 600
fuzz: .venv/.has-build
	@$(REQUIRE) clang-14 libclang-rt-14-dev $(LIBRARIES)
	CC=clang-14 CXX=clang++-14 cmake -B build/fuzz $(UNITY) -DFUSILE_FUZZ=ON \
	  -DCMAKE_CXX_FLAGS='$(SANITIZE) -fsanitize=fuzzer-no-link'
	cmake --build build/fuzz --target fuzz_read_graph fuzz_read_model
	mkdir -p build/fuzz/corpus && cp examples/*.graph tests/cpp/text/*.graph build/fuzz/corpus
	cd build/fuzz && ./fuzz_read_graph corpus -max_total_time=$(FUZZ_SECONDS) -timeout=5 -max_len=4096
	.venv/bin/python -m zipfile --extract tests/cpp/model/version_1.fusile build/fuzz/models
	cp tests/cpp/model/*.fusile tests/fuzz/*.npy build/fuzz/models
	cd build/fuzz && ./fuzz_read_model models -max_total_time=$(FUZZ_SECONDS) -timeout=5 -max_len=100000

bench: .venv/.has-dev .venv/.has-bench install
	.venv/bin/python benchmarks/measure.py kernels --device $(DEVICE)
	.venv/bin/python benchmarks/measure.py models --device $(DEVICE) --backends fusile inductor aot_eager
	.venv/bin/python benchmarks/measure.py products --device $(DEVICE) --only 'row_*' --dtype bfloat16
	.venv/bin/python benchmarks/operators.py --device $(DEVICE)
	.venv/bin/python benchmarks/permutations.py --device $(DEVICE)
	.venv/bin/python benchmarks/reductions.py --device $(DEVICE)
	.venv/bin/python benchmarks/widths.py --device $(DEVICE) --plot build/widths.png
	.venv/bin/python benchmarks/threads.py
	.venv/bin/python benchmarks/matmuls.py
	.venv/bin/python benchmarks/measure.py products --device $(DEVICE) --only 'tile_*' 'conv_*' --backends fusile inductor eager
	.venv/bin/python benchmarks/measure.py convolutions --device $(DEVICE)
	.venv/bin/python benchmarks/measure.py awkward --device $(DEVICE) --backends fusile inductor eager
	.venv/bin/python benchmarks/measure.py attention
	.venv/bin/python benchmarks/measure.py language --only 'decode_*' --dtype bfloat16
	.venv/bin/python benchmarks/cpu_peers.py
	.venv/bin/python benchmarks/exported_models.py
	test $(DEVICE) = cpu || .venv/bin/python benchmarks/exported_on_gpu.py
	.venv/bin/python benchmarks/first_result.py
	.venv/bin/python benchmarks/decoding.py --device $(DEVICE)
	.venv/bin/python benchmarks/measure.py tunable --device $(DEVICE) --backends fusile:max-autotune fusile inductor
	.venv/bin/python benchmarks/optimiser.py --device $(DEVICE)
	.venv/bin/python benchmarks/compile_time.py --device $(DEVICE)
	.venv/bin/python benchmarks/warm_start.py --device $(DEVICE)
	.venv/bin/python benchmarks/lengths.py --device $(DEVICE)
	.venv/bin/python benchmarks/measure.py coverage --device $(DEVICE) --backends fusile eager
	.venv/bin/python benchmarks/architectures.py --device $(DEVICE)

lint: .venv/.has-dev .venv/.has-build
	@$(REQUIRE) clang-format-14 clang-tidy-14 g++ $(LIBRARIES) libgtest-dev libgmock-dev python3-dev
	@clang-format-14 --dry-run --Werror $(CPP_FILES)
	ruff format --check
	ruff check
	mypy
	cmake -B build/lint $(UNITY) -DFUSILE_TESTS=ON -DFUSILE_PYTHON=ON -DPython_EXECUTABLE=$(VENV)/bin/python
	.venv/bin/python tools/tidy.py clang-tidy-14 build/lint

format: .venv/.has-dev
	@$(REQUIRE) clang-format-14
	@clang-format-14 -i $(CPP_FILES)
	ruff check --fix-only
	ruff format

clean:
	rm -rf build dist

.venv/bin/pip:
	@$(REQUIRE) python3-venv
	$(PYTHON) -m venv .venv

# One stamp for each dependency group of pyproject.toml, which pip reads from version 25.1 on.
.venv/.has-%: pyproject.toml | .venv/bin/pip
	.venv/bin/python -m pip install --quiet 'pip>=25.1'
	.venv/bin/python -m pip install --group $*
	touch $@
