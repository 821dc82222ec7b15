# `make demo` and `make test` set up all that they need on Debian or Ubuntu.

PYTHON = /usr/bin/python3
VENV = .venv
BIN = $(CURDIR)/$(VENV)/bin
IMAGE = build/debian.qcow2
NEED_IMAGE = cloud or linux_guest_moves or with_an_image
MOST_GUESTS = tests/batch tests/syscalls tests/vm
PYTEST = $(BIN)/pytest -q -p no:cacheprovider -m 'not long'

TO_RUN = gcc libc6-dev python3-venv qemu-system-x86 openmpi-bin libopenmpi-dev xz-utils zstd
TO_TEST = $(TO_RUN) g++ gdb gfortran git iproute2 procps netpipe-openmpi python3-mpi4py \
	openfoam openfoam-examples qemu-utils openssh-client openssh-server \
	mmdebstrap fakeroot syslinux syslinux-common mtools e2fsprogs \
	libnfs13 nfs-ganesha nfs-ganesha-vfs rpcbind \
	slurmctld slurmd slurm-client munge nftables environment-modules prometheus rpm \
	debian-archive-keyring squashfs-tools bubblewrap
TO_TEST_ALL = clang libclang-rt-dev valgrind linux-perf

# OSv's release is pulled if the store has no kernel, unless the caller is offline.
ifeq ($(origin PULL_OSV),undefined)
export PULL_OSV := $(if $(filter-out 0 no false,$(OSVHPC_OFFLINE)),no,yes)
endif

# Only the steps that fetch packages may use the network.
export OSVHPC_OFFLINE = 1
FETCH = OSVHPC_OFFLINE=
AS_ANY_USER = OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# Every rank starts a Python, which should not compile our modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs demo test test-all image-tests guest-tests other-tests lint to-run to-test
.PHONY: osv-kernel linux-kernel linux-kernel-with-fuse lab lab-node

demo: to-run
	$(MAKE) osv-kernel linux-kernel
	mkdir -p build
	mpicc osvhpc/bench/programs/hello.c -o build/hello
	$(AS_ANY_USER) $(BIN)/osvhpc mpirun --oversubscribe -np 2 build/hello

# Cloud images take long to build and boot, and mostly use one core, so the other guests run beside
# them. The remaining tests go to the core that is free first.
test: to-test
	$(MAKE) osv-kernel linux-kernel-with-fuse
	$(MAKE) --jobs=2 --keep-going image-tests lint guest-tests other-tests

test-all: test
	.ci/install-packages $(TO_TEST_ALL)
	$(FETCH) $(BIN)/python -m tests.lab.debian13
	$(BIN)/pytest -q -m long

# TESTS are pytest's arguments. Without them, the lab's own short tests run.
lab: to-test
	$(MAKE) osv-kernel linux-kernel lab-node
	$(if $(TESTS),$(BIN)/python -m tests.lab.suite $(TESTS),$(BIN)/pytest -m 'not long' tests/lab)

image-tests: $(IMAGE)
	$(PYTEST) -k '$(NEED_IMAGE)'

guest-tests: $(VENV)/installed
	$(PYTEST) -k 'not ($(NEED_IMAGE))' $(MOST_GUESTS)

other-tests: lab-node
	$(PYTEST) -k 'not ($(NEED_IMAGE))' $(addprefix --ignore=,$(MOST_GUESTS))

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed
	$(BIN)/python -c 'from osvhpc.runtime.abi import manual; print(manual.page(), end="")' >docs/system-calls.md

to-run:
	.ci/install-packages $(TO_RUN)

to-test:
	.ci/install-packages $(TO_TEST)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

osv-kernel: $(VENV)/installed
	@test -n "$$($(BIN)/osvhpc kernel list 2>/dev/null)" || \
	{ test "$(PULL_OSV)" = yes && $(FETCH) $(BIN)/osvhpc kernel pull; } || \
	echo 'Going on without OSv: the store has no kernel, and none was pulled.' >&2

lab-node: $(VENV)/installed
	$(FETCH) $(BIN)/python -m tests.lab

linux-kernel: $(VENV)/installed
	$(BIN)/osvhpc linux list | grep -q 'usable$$' || $(FETCH) $(BIN)/osvhpc linux pull

# Kernels that the first release stored lack it.
linux-kernel-with-fuse: linux-kernel
	$(BIN)/python -c 'from osvhpc.packages.kernels.linux_kernels import *; exit(not choose(None).has(BY_FUSE))' || \
	$(FETCH) $(BIN)/osvhpc linux pull

$(IMAGE): composer/debian/cloud_disk.py | $(VENV)/installed
	$(FETCH) $(BIN)/osvhpc linux build-image $@ --include openmpi-bin
