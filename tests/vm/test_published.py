"""Images of what Capstan's users have: Capstanfiles, osv.bootstrap's sets, and its languages."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.vm import composing
from tests.vm.composing import compose, osvhpc

SETS = """\
runtime: native
config_set:
  nap: {base: "osv.bootstrap:sleep", env: {SLEEP_SECONDS: 1}}
  show: {bootcmd: /bin/cd.so /data; /bin/cat.so $WHAT, env: {WHAT: word}}
config_set_default: hello_world,nap,show
"""
SHOW = """\
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **names) { while (*++names) puts(getenv(*names)); }
"""


def test_a_capstanfile_boots(osv, tmp_path):
    (tmp_path / "app/build").mkdir(parents=True)
    composing.native("tool", tmp_path / "app/build/tool.so")
    text = "base: cloudius/osv-base\ncmdline: /tool.so say so exit 4\nfiles: {/tool.so: build/&}"
    (tmp_path / "app/Capstanfile").write_text(text)
    done = osvhpc(osv, "run", "--vm", "ram=256", compose(osv, tmp_path / "app", tmp_path / "image"))
    assert (done.returncode, done.stdout) == (4, b"so\n"), done.stderr


def test_the_bootstraps_sets_run_from_the_boot_line_and_from_cloud_init(osv, tmp_path):
    files = {"meta/run.yaml": SETS, "data/word": "word\n", "data/other": "other\n"}
    app = composing.folder(tmp_path / "app", "osv.cloud-init", files=files)
    (seed := tmp_path / "seed.yaml").write_text(
        "#cloud-config\nruncmd: [runscript /run/show, /bin/echo.so a  b]\n"
    )
    image = compose(osv, app, tmp_path / "image")
    done = osvhpc(osv, "run", "--vm", f"ram=256,metadata={seed}", "--env", "WHAT=other", image)
    assert (done.returncode, done.stdout) == (0, b"other\na b\nHello World\nother\n"), done.stderr


def test_a_launchs_environment_wins_over_a_packages(osv, tmp_path):
    subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "show"], input=SHOW, text=True, check=True)
    app = composing.folder(tmp_path / "app", "glibc", files={"usr/bin/show": tmp_path / "show"})
    with (app / "meta/package.yaml").open("a") as manifest:
        manifest.write("environment: {U: baked, V: baked, W: baked, WM_PROJECT_DIR: /usr/bin}\n")
    image = compose(osv, app, tmp_path / "image", "--env", "V=composed")
    words = ("-np", "1", "-x", "W=launch", "show", "U", "V", "W", "WM_PROJECT_DIR")
    vm = f"ram=256,img={image}"
    done = osvhpc(osv, "mpirun", "--vm", vm, *words, WM_PROJECT_DIR="/opt/the-hosts")
    assert done.stdout.split() == [b"baked", b"composed", b"launch", b"/usr/bin"], done.stderr


def test_an_image_finds_the_address_of_its_own_name(osv, tmp_path):
    files = {"usr/bin/hostname": Path(shutil.which("hostname"))}
    image = compose(osv, composing.folder(tmp_path / "app", "glibc", files=files), tmp_path / "i")
    done = osvhpc(osv, "run", "--vm", "ram=256", image, "/usr/bin/hostname", "--ip-address")
    assert (done.returncode, done.stdout) == (0, b"127.0.0.1\n"), done.stderr


LANGUAGES = {
    "python": (
        "python3",
        "m.py",
        "import json, math, sys\nprint(json.dumps([math.e, sys.argv[1:]]))",
    ),
    "node": ("node", "m.js", "console.log(JSON.stringify([Math.E, process.argv.slice(2)]))"),
    "java": (
        "java",
        "M.java",
        "class M { public static void main(String[] a) { System.out.println(Math.E + a[1]); } }",
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("runtime", LANGUAGES)
def test_a_runtime_is_the_hosts_own_build(osv, tmp_path, runtime):
    program, name, text = LANGUAGES[runtime]
    if not shutil.which("javac" if runtime == "java" else program):
        pytest.skip(f"needs {runtime}")
    main = Path(name).stem if runtime == "java" else name
    run = f"runtime: {runtime}\nconfig_set: {{go: {{main: {main}, args: [x, y z]}}}}\n"
    app = composing.folder(tmp_path / "app", files={name: text, "meta/run.yaml": run})
    if runtime == "java":
        subprocess.run(["javac", name], cwd=app, check=True)
    bare = subprocess.check_output([program, main, "x", "y z"], cwd=app, env=os.environ)
    done = osvhpc(osv, "run", "--vm", "ram=1G", compose(osv, app, tmp_path / "image"))
    assert (done.returncode, done.stdout) == (0, bare), done.stderr


@pytest.mark.long
@pytest.mark.skipif("SPARK_HOME" not in os.environ, reason="SPARK_HOME names no Apache Spark")
def test_the_historic_spark_is_the_hosts_own(osv, tmp_path):
    worker = "org.apache.spark.deploy.worker.Worker"
    line = f"/java.so -Xmx256m -cp /conf:/jars/* {worker} --help"
    run = f"runtime: native\nconfig_set: {{go: {{bootcmd: {line}}}}}\n"
    app = composing.folder(tmp_path / "app", "apache.spark-2.1.1", files={"meta/run.yaml": run})
    words = ["java", "-cp", f"{os.environ['SPARK_HOME']}/jars/*", worker, "--help"]
    bare = subprocess.run(["env", "SPARK_LOCAL_IP=127.0.0.1", *words], capture_output=True)
    usage = bare.stderr[bare.stderr.index(b"Usage: Worker") :]
    done = osvhpc(osv, "run", "--vm", "ram=1G", compose(osv, app, tmp_path / "image"))
    assert (done.returncode, usage in done.stdout + done.stderr) == (0, True), done.stderr


@pytest.mark.long
def test_the_historic_open_mpis_launcher_runs_in_the_image(osv, programs, tmp_path):
    words = "--allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1 -n 2"
    line = f"/usr/bin/mpirun {words} /ranks sum"
    run = f"runtime: native\nconfig_set: {{go: {{bootcmd: {line}}}}}\n"
    files = {"meta/run.yaml": run, "ranks": programs / "ranks"}
    image = compose(
        osv, composing.folder(tmp_path / "app", "ompi-1.10", files=files), tmp_path / "i"
    )
    bare = subprocess.check_output(["mpirun", *words.split(), programs / "ranks", "sum"])
    done = osvhpc(osv, "run", "--vm", "ram=1G", image)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == sorted(bare.splitlines())
