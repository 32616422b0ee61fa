# Each target uses $(PYTHON) if that has the dependencies, and otherwise installs them into .venv.
PYTHON ?= python3
CONFIG ?= configs/digits.yaml
SWEEP_ARCH ?= sm_90
SANITIZER ?= compute-sanitizer
SANITIZER_TOOLS ?= memcheck racecheck initcheck
# One rank a GPU, but at least two, so that there is something to synchronise.
RANKS ?= $$("$$python" -c "import torch; print(max(2, torch.cuda.device_count()))")
# Some tests read a whole GPU's free memory, so they must run alone. A worker starts ranks of its
# own, hence the cap.
TEST_WORKERS := 1 if torch.cuda.is_available() else min(4, len(os.sched_getaffinity(0)))

# What `make test-quick` runs, within 3 minutes on two cores. Every family must be here. A new test
# is quick if its file or folder is listed whole, and otherwise runs only in `make test`.
QUICK_TESTS := \
	tests/batch_norm/test_modules.py \
	tests/batch_norm/test_values.py::test_activation_and_residual \
	tests/row_norm/test_modules.py \
	tests/row_norm/test_buffers.py \
	tests/row_norm/test_values.py::test_dtypes \
	tests/group_norm/test_modules.py \
	tests/group_norm/test_values.py::test_dtypes \
	tests/distributed/test_across_ranks.py::test_sub_groups_keep_their_statistics_apart \
	tests/distributed/test_across_ranks.py::test_a_gloo_group_serves_any_device \
	tests/convert/test_convert.py \
	tests/convert/test_fuse.py::test_a_forward \
	tests/graphed/test_replay.py \
	tests/cluster/test_init_distributed.py \
	tests/training/test_config.py \
	tests/tooling/test_api_reference.py \
	tests/tooling/test_readme.py \
	tests/tooling/test_structure.py \
	tests/compat

export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))

.PHONY: train test test-quick wheel docs sanitize benchmark lint
.ONESHELL:
.SHELLFLAGS := -ec
.SILENT:

# The optional packages serve image folders, their models and plots; the digits need none of them.
train:
	python=$$("$(PYTHON)" scripts/environment.py train --optional matplotlib pillow timm torchvision)
	"$$python" -m syncnorm build --for-this-machine
	"$$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
		--nproc-per-node $(RANKS) launch/train.py "$(CONFIG)"

# `-n auto` lets --pdb in ARGS ask for one process, as `-n 0` does.
test:
	python=$$("$(PYTHON)" scripts/environment.py test)
	"$$python" -m syncnorm build --for-this-machine
	workers=$$("$$python" -c "import os, torch; print($(TEST_WORKERS))")
	parallel=
	if [ "$$workers" -gt 1 ]; then
		export OMP_NUM_THREADS=1 PYTEST_XDIST_AUTO_NUM_WORKERS=$$workers
		parallel="-n auto --dist loadfile"
	fi
	"$$python" -m pytest $$parallel $(ARGS)

# These tensors are small, and on a busy machine torch's threads would spin waiting for each other.
test-quick:
	python=$$("$(PYTHON)" scripts/environment.py test)
	"$$python" -m syncnorm build --for-this-machine
	OMP_NUM_THREADS=1 "$$python" -m pytest $(QUICK_TESTS) $(ARGS)

# The wheel is for $(PYTHON)'s torch, which pip's isolated build can't see. So the build tools go to
# a folder of their own. The wheel is also for other machines, so this one's GPUs are hidden, and
# so is the user's cache, which a newer Linux may have filled.
wheel:
	python=$$("$(PYTHON)" scripts/environment.py --optional ninja)
	"$$python" -m pip install -q -U --no-deps --target build/tools 'setuptools>=77' 'ninja>=1.11'
	export PYTHONPATH="$(CURDIR)/build/tools:$$PYTHONPATH" PATH="$(CURDIR)/build/tools/bin:$$PATH"
	CUDA_VISIBLE_DEVICES= SYNCNORM_CACHE_DIR="$(CURDIR)/build/cache" SYNCNORM_REQUIRE_OPERATORS=1 \
		"$$python" -m pip wheel --verbose --no-build-isolation --no-deps --wheel-dir dist .

docs:
	python=$$("$(PYTHON)" scripts/environment.py)
	"$$python" scripts/api_reference.py

# Without torch's cache each tensor is an allocation of its own, whose bounds the tools can see.
# initcheck must follow torch's kernels too, or it takes what they wrote for uninitialised.
# API errors are left to the callers, which raise: the tools would also report those that are handled.
sanitize:
	python=$$("$(PYTHON)" scripts/environment.py)
	"$$python" -m syncnorm build --for-this-machine
	failed=
	for tool in $(SANITIZER_TOOLS); do
		case $$tool in
			initcheck) options= ;;
			memcheck) options="--kernel-name kns=syncnorm --padding 256" ;;
			*) options="--kernel-name kns=syncnorm" ;;
		esac
		echo "$$tool:"
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$(SANITIZER)" --tool $$tool $$options --error-exitcode 1 \
			--report-api-errors no --target-processes application-only --print-limit 20 \
			"$$python" -m tests.tooling.sanitizer_workload $(ARGS) || failed="$$failed $$tool"
	done
	test -z "$$failed" || { echo "failed:$$failed" >&2; exit 1; }

# The scripts leave out the models of an optional library that is missing.
benchmark:
	python=$$("$(PYTHON)" scripts/environment.py benchmark \
		--optional diffusers mmcv-lite timm transformers)
	"$$python" -m syncnorm build --for-this-machine
	"$$python" benchmarks/publish.py $(ARGS)

lint:
	python=$$("$(PYTHON)" scripts/environment.py train lint)
	"$$python" -m ruff check .
	"$$python" -m ruff format --check .
	"$$python" -m mypy
	"$$(dirname "$$python")/lint-imports" --no-cache
	find csrc benchmarks tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs "$$(dirname "$$python")/clang-format" --dry-run --Werror

# The tuning tools, linked to the kernel library; see docs/kernels.md.
build/sweep_%: benchmarks/sweep_%.cu $(wildcard benchmarks/*.cuh csrc/kernels/*/*.* csrc/kernels/*/*/*.*)
	python=$$("$(PYTHON)" scripts/environment.py)
	nvcc=$$("$$python" -c "from syncnorm._native import find_nvcc; print(find_nvcc() or 'nvcc')")
	kernels=$$("$$python" -c "from syncnorm import _native as n; print(n.build_kernels(n.visible_gpus()))")
	mkdir -p build
	"$$nvcc" -std=c++17 -O3 -arch=$(SWEEP_ARCH) -Icsrc/kernels -L"$$(dirname "$$nvcc")/../lib" \
		-Xlinker="$$kernels,-rpath,$$(dirname "$$kernels")" $< -o $@
