"""Which entry points lead to an import, however the library was built."""

import pytest

from osvhpc.composer.check import reachability
from osvhpc.core import cache
from tests.unit import native

C = """
#include <unistd.h>
#define APART __attribute__((noipa))
APART static int inner(void) { return fork() + 1; }
APART static int calm(void) { return getpid() + 1; }
int harmless(void) { return calm() * 3; }
int direct(void) { return fork() + 1; }
int tail(void) { return inner(); }
int through_export(void) { return direct() * 2; }
int rarely(int x) { if (__builtin_expect(x == 9, 0)) { inner(); __builtin_trap(); } return x; }
void *address(void) { return inner; }
static int (*volatile table[])(void) = {calm, inner};
int through_table(int i) { return table[i](); }
static int (*volatile quiet[])(void) = {calm, calm};
int through_quiet_table(int i) { return quiet[i](); }
static void *pick(void) { return inner; }
static int picked(void) __attribute__((ifunc("pick")));
int through_ifunc(void) { return picked() + 1; }
__attribute__((constructor)) static void start(void) { calm(); }
"""
CPP = """
#include <unistd.h>
struct Job { virtual int run(); };
struct Forking : Job { int run() override; };
int Job::run() { return getpid(); }
int Forking::run() { return fork(); }
namespace { struct Hidden : Job { int run() override { return fork() + 1; } }; }
extern "C" {
Job *plain() { return new Job; }
Job *forking() { return new Forking; }
Job *hidden() { return new Hidden; }
int catching(void (*f)()) { try { f(); } catch (int) { return fork(); } return 0; }
}
"""
BUILDS = [
    "-O0",
    "-O2",
    "-Os -s",
    "-O2 -fno-plt -s",
    "-O2 -fcf-protection=full -Wl,-z,ibtplt,-z,now",
    "-O2 -Wl,-Bsymbolic,-z,pack-relative-relocs",
    "-O2 -fuse-ld=gold",
]


def leading_to_fork(library):
    return set(reachability.entry_points(library, ["fork"])["fork"])


@pytest.mark.parametrize("flags", BUILDS)
def test_c(tmp_path, flags):
    assert leading_to_fork(native.library(tmp_path / "libc1.so", C, *flags.split())) == {
        *("direct", "tail", "rarely", "address"),
        *("through_export", "through_table", "through_ifunc"),
    }


@pytest.mark.parametrize("flags", ["-O0", "-O2 -s", "-O2 -fno-plt -Wl,-Bsymbolic"])
def test_cpp(tmp_path, flags):
    library = native.library(tmp_path / "libjob.so", CPP, *flags.split(), language="c++")
    names = {name for name in leading_to_fork(library) if not name.startswith("_Z")}
    assert names == {"forking", "hidden", "catching"}


@pytest.mark.parametrize(
    ("declaration", "flags"),
    [
        ("__attribute__((constructor)) static", "-O0"),
        ("__attribute__((constructor))", "-O2 -fno-plt -s"),
        ("__attribute__((destructor)) static", "-O2"),
        ("__attribute__((constructor)) static", "-O2 -Wl,-z,pack-relative-relocs"),
        ("", "-O2 -Wl,-init,early"),
    ],
)
def test_what_runs_at_load(tmp_path, declaration, flags):
    source = f"int fork(void); {declaration} void early(void) {{ fork(); }}"
    library = native.library(tmp_path / "libearly.so", source, *flags.split())
    assert reachability.AT_LOAD in leading_to_fork(library)


def test_code_with_no_unwind_table_is_untraced(tmp_path):
    flags = ("-O2", "-fno-asynchronous-unwind-tables")
    assert reachability.UNTRACED in leading_to_fork(native.library(tmp_path / "libx.so", C, *flags))


def test_a_library_with_no_sections_is_untraced(tmp_path):
    path = tmp_path / "libx.so"
    native.library(path, C)
    path.write_bytes(native.without_sections(path.read_bytes()))
    assert leading_to_fork(str(path)) == {reachability.UNTRACED}


def test_answers_survive_a_damaged_cache_and_follow_the_file(tmp_path):
    path = tmp_path / "libx.so"
    library = native.library(path, "int fork(void); int before(void) { return fork(); }")
    assert leading_to_fork(library) == {"before"}
    for entry in cache.entry("reach", None).parent.glob("[0-9a-f]*"):
        entry.write_text("{")
    assert leading_to_fork(library) == {"before"}
    native.rewrite_unnoticed(path, b"before", b"behind")
    assert leading_to_fork(library) == {"behind"}
