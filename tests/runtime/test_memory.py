"""The OSv runtime's regions, mmap, mprotect, mremap and brk, with Linux as the oracle."""

import itertools
import random
from errno import EBADF, EEXIST, EFAULT, EINVAL, ENODEV, ENOMEM
from mmap import (
    MADV_DONTNEED,
    MADV_REMOVE,
    MAP_ANONYMOUS,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
)
from typing import NamedTuple

import pytest

from tests.runtime import scripts
from tests.runtime.scripts import ARENA, PAGE, call, marked, pages, store

FIXED, NOREPLACE = 0x10, 0x100000
MAY_MOVE, MOVE_TO = 1, 3
ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS
WRITABLE = PROT_READ | PROT_WRITE
PAGES = 24
PRIVATE_FILE, SHARED_FILE = 3, 4


def at(page):
    return ARENA + page * PAGE


def anonymous(page, count, protection=WRITABLE):
    return call("mmap", at(page), count * PAGE, protection, ANONYMOUS | FIXED, -1, 0)


def two_files(count=PAGES):
    """Page N of descriptor D starts with 1000 D + N."""
    for fd in (PRIVATE_FILE, SHARED_FILE):
        yield call("memfd_create", [0], 0)
        yield call("ftruncate", fd, count * PAGE)
        for page in range(count):
            yield call("pwrite64", fd, [1000 * fd + page], 8, page * PAGE)


class Page(NamedTuple):
    mapping: int  # pages with the same number are surely in one of Linux's own regions
    fd: int
    protection: int


def random_steps(rng):
    """Tracks the pages only to stay away from calls that Linux may leave half done."""
    arena, numbers = [None] * PAGES, itertools.count()
    for _ in range(300):
        start = rng.randrange(PAGES)
        count = rng.randint(1, min(6, PAGES - start))
        span, size = slice(start, start + count), count * PAGE - rng.choice([0, 1, PAGE - 1])
        old, protection = arena[span], rng.choice([0, PROT_READ, WRITABLE, WRITABLE])
        match rng.choice(["map", "map", "unmap", "protect", "store", "drop", "remap", "file"]):
            case "map":
                fd, how = rng.choice([-1, -1, PRIVATE_FILE, SHARED_FILE]), FIXED
                if rng.random() < 0.3:
                    how = NOREPLACE
                flags = {-1: ANONYMOUS, PRIVATE_FILE: MAP_PRIVATE, SHARED_FILE: MAP_SHARED}[fd]
                offset = rng.randrange(PAGES - count + 1) * PAGE
                yield call("mmap", at(start), size, protection, flags | how, fd, offset)
                if how == FIXED or not any(old):
                    arena[span] = [Page(next(numbers), fd, protection)] * count
            case "unmap":
                yield call("munmap", at(start), size)
                arena[span] = [None] * count
            case "protect" if all(old) or not old[0]:
                yield call("mprotect", at(start), size, protection)
                if all(old):
                    new = {page: Page(next(numbers), page.fd, protection) for page in old}
                    arena[span] = [new[page] for page in old]
            case "store":
                for index, page in enumerate(old, start):
                    if page and page.protection == WRITABLE:
                        yield store(at(index), rng.randrange(1, 1000))
            case "drop" if all(old):
                yield call("madvise", at(start), size, MADV_DONTNEED)
            case "remap" if old[0] and old[0].fd == -1 and len(set(old)) == 1:
                yield from random_remap(rng, arena, span, old[0]._replace(mapping=next(numbers)))
            case "file":
                yield call("pread64", SHARED_FILE, [0], 8, start * PAGE)
                yield call("pwrite64", SHARED_FILE, [rng.randrange(1000)], 8, count * PAGE)
        yield pages(ARENA, PAGES)


def random_remap(rng, arena, span, page):
    count = span.stop - span.start
    to = rng.choice([span.start, rng.randrange(PAGES)])
    wanted = rng.randint(1, min(8, PAGES - to))
    if to == span.start:
        yield call("mremap", at(to), count * PAGE, wanted * PAGE, 0)
        if any(arena[span.stop : to + wanted]):
            return
    elif to + wanted <= span.start or span.stop <= to:
        yield call("mremap", at(span.start), count * PAGE, wanted * PAGE, MOVE_TO, at(to))
    else:
        return
    arena[span] = [None] * count
    arena[to : to + wanted] = [page] * wanted


@pytest.mark.parametrize("seed", range(20))
def test_random_calls_leave_the_same_pages(as_on_linux, seed):
    script = [*two_files(), *random_steps(random.Random(seed))]
    assert len(as_on_linux(script)) == len(script)


def test_shared_anonymous_memory_is_kept_until_it_is_removed(as_on_linux):
    script = [call("mmap", ARENA, 2 * PAGE, WRITABLE, MAP_SHARED | MAP_ANONYMOUS | FIXED, -1, 0)]
    script += [store(at(0), 6), store(at(1), 7), call("madvise", ARENA, 2 * PAGE, MADV_DONTNEED)]
    script += [call("madvise", ARENA, PAGE, MADV_REMOVE), pages(ARENA, 2)]
    assert as_on_linux(script)[-1] == "w0 w7"


def test_truncation_takes_pages_from_a_mapping_and_growth_gives_zeros(as_on_linux):
    script = [*two_files(3), call("mmap", ARENA, 3 * PAGE, WRITABLE, MAP_SHARED | FIXED, 4, 0)]
    script += [store(at(2), 7), call("ftruncate", 4, PAGE), pages(ARENA, 3)]
    script += [call("ftruncate", 4, 3 * PAGE), pages(ARENA, 3)]
    assert as_on_linux(script)[-3:] == ["w4000 - -", "0", "w4000 w0 w0"]


def test_the_list_of_regions_grows_and_shrinks(as_on_linux):
    order = random.Random(0).sample(range(0, 1200, 2), 600)
    script = [anonymous(0, 1200), *(call("mprotect", at(page), PAGE, 0) for page in order)]
    script += [pages(ARENA, 1200), *(call("munmap", at(page), PAGE) for page in order)]
    assert as_on_linux([*script, pages(ARENA, 1200)])[-1].split() == ["-", "w0"] * 600


def test_a_mapping_that_cannot_grow_moves_with_its_content(as_on_linux):
    script = [anonymous(0, 2), anonymous(2, 1, 0), store(at(1), 7)]
    script += [marked(call("mremap", ARENA, 2 * PAGE, 4 * PAGE, MAY_MOVE)), pages(ARENA, 2)]
    assert as_on_linux([*script, pages("mark", 4)])[-2:] == ["- -", "w0 w7 w0 w0"]


def test_a_shared_mapping_moves_and_outlives_its_descriptor(as_on_linux):
    script = [*two_files(4), call("dup", SHARED_FILE)]
    script += [call("mmap", ARENA, 2 * PAGE, WRITABLE, MAP_SHARED | FIXED, 5, PAGE)]
    script += [call("mprotect", ARENA, PAGE, PROT_READ)]  # splits it
    script += [call("close", 5), call("mremap", at(1), PAGE, 2 * PAGE, MOVE_TO, at(4))]
    script += [store(at(5), 7), pages(ARENA, 6), call("munmap", ARENA, 6 * PAGE)]
    lines = as_on_linux([*script, call("pread64", SHARED_FILE, [0], 8, 3 * PAGE)])
    assert lines[-3:] == ["r4001 - - - w4002 w7", "0", "8 [7]"]


@pytest.mark.parametrize("seed", range(3))
def test_the_heap_gives_zeros_again_after_it_shrank(as_on_linux, seed):
    rng, script = random.Random(seed), [marked(call("brk", 0))]
    for _ in range(40):
        count = rng.choice([1, 2, 511, 512, 513, 1024, 1500])
        script.append(call("brk", f"mark+{count * PAGE - rng.choice([0, 8])}"))
        for page in (page for page in (0, 1, 510, 511, 512, 1023, 1499) if page < count):
            script += [pages(f"mark+{page * PAGE}", 1), store(f"mark+{page * PAGE}", 1 + page)]
    script += [call("brk", "mark"), call("brk", f"mark+{1 << 46}")]
    assert as_on_linux(script)[-2:] == ["mark+0", "mark+0"]


ERRORS = {
    "no size": (call("mmap", 0, 0, WRITABLE, ANONYMOUS, -1, 0), EINVAL),
    "no kind": (call("mmap", 0, PAGE, WRITABLE, MAP_ANONYMOUS, -1, 0), EINVAL),
    "odd address": (call("mmap", at(9) + 1, PAGE, WRITABLE, ANONYMOUS | FIXED, -1, 0), EINVAL),
    "odd offset": (call("mmap", 0, PAGE, PROT_READ, MAP_PRIVATE, PRIVATE_FILE, 1), EINVAL),
    "endless": (call("mmap", 0, -1, 0, ANONYMOUS, -1, 0), ENOMEM),
    "taken": (call("mmap", at(1), 2 * PAGE, 0, ANONYMOUS | NOREPLACE, -1, 0), EEXIST),
    "no file": (call("mmap", 0, PAGE, PROT_READ, MAP_PRIVATE, 99, 0), EBADF),
    "a pipe": (call("mmap", 0, PAGE, PROT_READ, MAP_PRIVATE, 5, 0), ENODEV),
    "odd unmap": (call("munmap", ARENA + 1, PAGE), EINVAL),
    "empty unmap": (call("munmap", ARENA, 0), EINVAL),
    "endless unmap": (call("munmap", ARENA, -PAGE), EINVAL),
    "odd protect": (call("mprotect", ARENA + 1, PAGE, 0), EINVAL),
    "protect a hole": (call("mprotect", at(2), PAGE, 0), ENOMEM),
    "endless protect": (call("mprotect", ARENA, -PAGE, 0), ENOMEM),
    "remap a hole": (call("mremap", at(2), PAGE, 2 * PAGE, MAY_MOVE), EFAULT),
    "remap to nothing": (call("mremap", ARENA, PAGE, 0, MAY_MOVE), EINVAL),
    "no room to grow": (call("mremap", ARENA, PAGE, 2 * PAGE, 0), ENOMEM),
    "advise a hole": (call("madvise", at(2), PAGE, MADV_DONTNEED), ENOMEM),
    "sync a hole": (call("msync", at(1), 2 * PAGE, 4), ENOMEM),
    "buffer over a hole": (call("rt_sigpending", at(2) - 4, 8), EFAULT),
    "buffer around the end": (call("pread64", PRIVATE_FILE, -4, 8, 0), EFAULT),
    "remap onto itself": (call("mremap", ARENA, 2 * PAGE, 2 * PAGE, MOVE_TO, at(1)), EINVAL),
    "remap fixed, unmoved": (call("mremap", ARENA, PAGE, PAGE, 2, at(4)), EINVAL),
    "remap's flags": (call("mremap", ARENA, 2 * PAGE, PAGE, 0x100), EINVAL),
    "protection": (call("mprotect", ARENA, PAGE, 0x100), EINVAL),
    "advice": (call("madvise", ARENA, PAGE, 999), EINVAL),
    "lock a hole": (call("mlock", at(2), PAGE), ENOMEM),
    "unlock a hole": (call("munlock", at(1), 2 * PAGE), ENOMEM),
    "lock's flags": (call("mlock2", ARENA, PAGE, 2), EINVAL),
    "lock nothing": (call("mlockall", 0), EINVAL),
    "sync's flags": (call("msync", ARENA, PAGE, 5), EINVAL),
    "remove private pages": (call("madvise", ARENA, PAGE, MADV_REMOVE), EINVAL),
    "odd mincore": (call("mincore", ARENA + 1, 1, [0]), EINVAL),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_bad_call_fails_and_changes_nothing(as_on_linux, name):
    step, error = ERRORS[name]
    script = [*two_files(1), call("pipe2", [0], 0), anonymous(0, 2), store(at(1), 7), step]
    result, after = as_on_linux([*script, pages(ARENA, 5)])[-2:]
    assert (result.split()[0], after) == (str(-error), "w0 w7 - - -")


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (call("mremap", ARENA, PAGE, 2 * PAGE, MAY_MOVE), "mremap of a private file mapping"),
        (call("mmap", 1 << 46, PAGE, 0, ANONYMOUS | FIXED, -1, 0), "mmap at the fixed address"),
    ],
    ids=["mremap", "mmap"],
)
def test_what_cannot_be_served_ends_the_rank_by_name(on_runtime, step, name):
    script = [*two_files(1), call("mmap", ARENA, PAGE, WRITABLE, MAP_PRIVATE | FIXED, 3, 0), step]
    assert scripts.run(on_runtime, script)[-1].startswith(f"refused: {name}")


def test_guard_pages_are_not_claimed_to_be_installed(on_runtime):
    """glibc asks for them for each thread's stack, and uses mprotect if the advice is unknown."""
    script = [anonymous(0, 1), call("madvise", ARENA, PAGE, 102)]
    assert scripts.run(on_runtime, script)[-1] == str(-EINVAL)
