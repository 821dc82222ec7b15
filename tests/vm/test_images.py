"""Composed images: in plain QEMU, under `osvhpc run`, and as the guests of an MPI job."""

import os
import random
import shutil
import signal
import subprocess

import pytest

from tests.vm import composing
from tests.vm.composing import boot, compose, osvhpc
from tests.vm.harness import OSVHPC, PATIENCE, empty, lines, run, wait_until

CASES = [
    *(("files", name) for name in ("names", "seek", "large", "mmap", "temporary")),
    *(("signals", name) for name in ("mask", "interrupt", "fault")),
    *(("system", name) for name in ("uptime", "threads", "cancel", "sockets", "waiting", "dlopen")),
    ("process", "maths"),
]
RUN_YAML = """\
runtime: native
config_set:
  greet:
    bootcmd: /tool.so say $WHO; /tool.so env WHO warn oh exit 7
    env: {WHO: '"größe; b"'}
  other: {bootcmd: /tool.so say other}
config_set_default: greet
"""


@pytest.fixture(scope="module")
def tool(tmp_path_factory):
    return composing.native("tool", tmp_path_factory.mktemp("native") / "tool.so")


@pytest.fixture(scope="module")
def linux_image(osv, programs, tmp_path_factory):
    place = tmp_path_factory.mktemp("linux")
    files = {f"bin/{name}": programs / name for name in {*dict(CASES), "ranks"}}
    app = composing.folder(place / "app", "openmpi", files=files | {"data/word": "the image's"})
    line = "; ".join(f"/bin/{program} {name} ." for program, name in CASES)
    return compose(osv, app, place / "app.qcow2", "--run", line)


def awkward_tree(root):
    chance = random.Random(4)
    names = ["größe", "日本語", "a b", ".hidden", "x" * 255, "-", os.fsdecode(b"\xff")]
    for folder in (root, root / "é", root / "é" / "deep"):
        folder.mkdir(parents=True)
        for name, size in zip(names, (0, 1, 511, 512, 4096, 4097, 70000), strict=True):
            (folder / name).write_bytes(chance.randbytes(size))
        links = {"near": "größe", "dot": ".hidden", "up": "../a b", "dangling": "nowhere"}
        for name, target in links.items():
            (folder / name).symlink_to(target)
    (root / "empty").mkdir()
    (root / "folder").symlink_to("é")


def test_osv_reads_an_awkward_tree_in_plain_qemu(osv, tool, tmp_path):
    app = composing.folder(tmp_path / "app", files={"tool.so": tool})
    awkward_tree(app / "tree")
    reader = tmp_path / "reader"
    subprocess.run(
        ["cc", f"-I{composing.PROGRAMS}", composing.NATIVE / "tool.c", "-o", reader], check=True
    )
    bare = subprocess.check_output([reader, "tree", "tree"], cwd=app, env={"LC_ALL": "C"})
    assert bare.count(b"\n") > 60
    image = compose(osv, app, tmp_path / "raw.img", "--run", "/tool.so tree tree exit 3")
    assert boot(image) == bare + b"osvhpc: exit status 3\n"


def test_linux_programs_behave_in_plain_qemu(linux_image, programs, tmp_path):
    bare = b"".join(run([programs / p, name, "."], tmp_path).stdout for p, name in CASES)
    assert boot(linux_image).replace(b"destructor\n", b"") == bare


def test_a_capstan_package_runs_like_a_command(osv, tool, tmp_path):
    files = {"tool.so": tool, "meta/run.yaml": RUN_YAML, "init/10": "/tool.so say first"}
    image = compose(osv, composing.folder(tmp_path / "app", files=files), tmp_path / "app.img")
    done = osvhpc(osv, "run", image)
    expected = 'first\ngröße; b\n"größe; b"\n'.encode()
    assert (done.returncode, done.stdout, done.stderr) == (7, expected, b"oh\n")
    data = bytes(range(256)) * 400
    words = ("/tool.so", "say", "$WHO; --env", "env", "WHO", "cat", "-", "return", 9)
    done = osvhpc(osv, "run", image, "--env", "WHO=me", *words, stdin=data)
    assert (done.returncode, done.stdout) == (9, b"first\n$WHO; --env\nme\n" + data)


def test_a_linux_program_has_streams_and_a_status(osv, linux_image):
    data = bytes(range(251)) * 900
    done = osvhpc(osv, "run", linux_image, "process", "copy", stdin=data)
    assert (done.returncode, done.stdout) == (0, data), done.stderr
    assert osvhpc(osv, "run", linux_image, "process", "segv").returncode == 128 + signal.SIGSEGV
    done = osvhpc(osv, "run", linux_image, "absent")
    assert (done.returncode, done.stderr) == (127, b"osvhpc: absent is not in the image\n")


def test_an_interrupt_reaches_the_program(osv, linux_image):
    with subprocess.Popen(
        [*OSVHPC, "run", linux_image, "process", "copy"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=osv.environment(),
        start_new_session=True,
        # A shell leaves it ignored for whatever it starts in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdin.write(bytes(30000))
        process.stdin.flush()
        assert process.stdout.read(1) == b"\0"
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        assert process.wait(PATIENCE) == 128 + signal.SIGINT


def test_ranks_run_the_images_program(osv, linux_image, programs, tmp_path):
    bare = run(["mpirun", "-np", 2, programs / "ranks", "sum"], tmp_path)
    words = ("-np", 1, "ranks", "sum", ":", "-np", 1, "/bin/ranks", "sum")
    guest = run(osv.command("mpirun", *words, vm=f"img={linux_image}"), tmp_path, osv.environment())
    assert (guest.status, lines(guest.stdout)) == (0, lines(bare.stdout)), guest.stderr


def test_a_rank_in_an_image_works_in_the_hosts_folder(osv, linux_image, programs, tmp_path):
    bare = run([programs / "files", "names", "."], empty(tmp_path / "bare"))
    command = osv.command("exec", "files", "names", ".", vm=f"img={linux_image}")
    assert run(command, empty(tmp_path / "guest"), osv.environment()) == bare


def test_a_hosts_mpi_program_boots_alone(osv, programs, tmp_path):
    image = compose(osv, programs / "objects", tmp_path / "objects.img")
    done = osvhpc(osv, "run", image)
    bare = run([programs / "objects"], empty(tmp_path / "bare"))
    assert (done.returncode, done.stdout, done.stderr) == (0, bare.stdout, bare.stderr)


def test_mpirun_finds_a_command_in_the_store(osv, programs, tmp_path):
    app = composing.folder(tmp_path / "app", "openmpi", files={"opt/ranks": programs / "ranks"})
    with (app / "meta/package.yaml").open("a") as manifest:
        manifest.write("provides: {onlyStored: /opt/ranks}\n")
    assert not shutil.which("onlyStored")
    assert osvhpc(osv, "package", "import", app).returncode == 0
    try:
        work = empty(tmp_path / "work")
        bare = run(["mpirun", "-np", 2, programs / "ranks", "sum"], work)
        guest = run(osv.command("mpirun", "-np", 2, "onlyStored", "sum"), work, osv.environment())
    finally:
        osvhpc(osv, "package", "remove", "app")
    assert (guest.status, lines(guest.stdout)) == (0, lines(bare.stdout)), guest.stderr


def test_composes_at_once_leave_a_sound_store(osv, guest_home, tmp_path):
    """The store is empty, so all four build the recipes. One is killed as the first arrives."""
    store = empty(tmp_path / "home/store")
    (store / "kernels").symlink_to(guest_home / "store/kernels")
    (tmp_path / "home/cache").symlink_to(guest_home / "cache")
    app, images = composing.folder(tmp_path / "app", "nfs"), empty(tmp_path / "images")
    expected = compose(osv, app, tmp_path / "alone.img").read_bytes()
    env = osv.environment(OSVHPC_HOME=str(tmp_path / "home"))
    commands = [[*OSVHPC, "compose", app, "-o", images / str(number)] for number in range(4)]
    killed = subprocess.Popen(commands.pop(), env=env)
    wait_until((store / "packages").exists)
    others = [subprocess.Popen(command, env=env) for command in commands]
    wait_until(lambda: any(store.glob("packages/glibc/*")))
    killed.kill()
    assert [process.wait(PATIENCE) for process in others] == [0, 0, 0]
    killed.wait()
    assert {path.read_bytes() == expected for path in images.iterdir()} == {True}
    assert len(list(store.glob("packages/[!.]*/*/package.mpm"))) == 2
