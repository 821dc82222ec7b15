# `make demo` and `make test` set up all that they need on Debian or Ubuntu.

PYTHON = /usr/bin/python3
VENV = .venv
BIN = $(CURDIR)/$(VENV)/bin
IMAGE = build/debian.qcow2
NEED_IMAGE = cloud or linux_guest_moves or with_an_image

TO_RUN = gcc libc6-dev python3-venv qemu-system-x86 openmpi-bin libopenmpi-dev xz-utils zstd
TO_TEST = $(TO_RUN) g++ gfortran git iproute2 procps netpipe-openmpi python3-mpi4py \
	openfoam openfoam-examples qemu-utils openssh-client openssh-server \
	mmdebstrap fakeroot syslinux syslinux-common mtools e2fsprogs \
	libnfs13 nfs-ganesha nfs-ganesha-vfs rpcbind \
	slurmctld slurmd slurm-client munge nftables environment-modules prometheus rpm \
	debian-archive-keyring
TO_TEST_ALL = clang libclang-rt-dev

# Only the steps that fetch packages may use the network.
export OSVHPC_OFFLINE = 1
FETCH = OSVHPC_OFFLINE=
AS_ANY_USER = OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
# Every rank starts a Python, which should not compile our modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all image-tests other-tests lint to-run to-test linux-kernel

demo: to-run
	$(MAKE) linux-kernel
	mkdir -p build
	mpicc osvhpc/bench/programs/hello.c -o build/hello
	$(AS_ANY_USER) $(BIN)/osvhpc mpirun --oversubscribe -np 2 build/hello

# Cloud images take long to build and boot, and mostly use one core, so the rest runs beside them.
test: to-test
	$(MAKE) linux-kernel
	$(MAKE) --jobs=2 image-tests other-tests

test-all: test
	.ci/install-packages $(TO_TEST_ALL)
	$(BIN)/pytest -q -m long

image-tests: $(IMAGE)
	$(BIN)/pytest -q -p no:cacheprovider -m 'not long' -k '$(NEED_IMAGE)'

other-tests: lint
	$(BIN)/pytest -q -m 'not long' -k 'not ($(NEED_IMAGE))'

lint: $(VENV)/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

to-run:
	.ci/install-packages $(TO_RUN)

to-test:
	.ci/install-packages $(TO_TEST)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[test]'
	touch $@

linux-kernel: $(VENV)/installed
	$(BIN)/osvhpc linux list | grep -q 'usable$$' || $(FETCH) $(BIN)/osvhpc linux pull

$(IMAGE): composer/debian_image.py | $(VENV)/installed
	$(FETCH) $(BIN)/osvhpc linux build-image $@ --include openmpi-bin
