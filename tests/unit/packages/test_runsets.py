import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm import package_yaml
from osvhpc.packages.mpm.cmdline import expand
from osvhpc.packages.resolve import config_sets
from tests.unit.packages.making import read_run, resolve

BASE = """
runtime: native
config_set:
  serve:
    bootcmd: >
      /server --port $PORT
      $ARGS
    env: {PORT: 010, ARGS: null}
  other: {bootcmd: /other}
config_set_default: serve
"""


def native(sets, default=""):
    return f"runtime: native\nconfig_set: {sets}\nconfig_set_default: {default}"


def test_bases_nest_and_the_child_wins(stored, folder):
    stored("base", run=BASE)
    stored("mid", require=["base"], run=native("{m: {base: 'base:serve', env: {PORT: 1, X: no}}}"))
    top = folder("top", require=["mid"], run=native("{t: {base: 'mid:m', env: {ARGS: a b}}}"))
    resolution = resolve(top)
    files = config_sets.run_files(resolution, {})
    assert {"/run/m", "/run/other", "/run/serve", "/run/t", "/run/sleep"} <= {*files}
    assert files["/run/serve"] == b"--env=PORT?=010 --env=ARGS?= /server --port $PORT $ARGS"
    (command,) = config_sets.commands(resolution, "t")
    assert command.argv == ("/server", "--port", "$PORT", "$ARGS")
    assert command.env == {"PORT": "1", "ARGS": "a b", "X": "no"}
    assert config_sets.commands(resolution, "t", {"PORT": "7"})[0].env["PORT"] == "7"


@pytest.mark.parametrize(
    ("run", "defaults"),
    [
        (native("{a: {bootcmd: /a}}", "other, a"), ["other", "a"]),
        (native("{a: {bootcmd: /a}}"), ["a"]),
        (native("{a: {bootcmd: /a}, b: {bootcmd: /b}}"), []),
        (native("", "other"), ["other"]),
        ("# nothing yet", ["serve"]),
        (None, ["serve"]),
    ],
)
def test_defaults(stored, folder, run, defaults):
    stored("base", run=BASE)
    assert config_sets.default_sets(resolve(folder("top", require=["base"], run=run))) == defaults


@pytest.mark.parametrize(
    ("runtime", "base", "bootcmd", "settings", "argv"),
    [
        (
            "java",
            "openjdk8-zulu-compact1",
            "/java -Xmx$XMX -cp $CLASSPATH $JVM_ARGS $MAIN $ARGS",
            "{main: /a.jar, xmx: 1g, classpath: [/a, /b], args: [x, y z]}",
            ["/java", "-Xmx1g", "-cp", "/a:/b", "-jar", "/a.jar", "x", "y z"],
        ),
        ("node", "node-4.4.5", "/n $NODE_ARGS $MAIN", "{main: /a.js}", ["/n", "--", "/a.js"]),
        ("python", "python-2.7", "/p $PYTHON_ARGS $MAIN", "{shell: True}", ["/p", "-O", "-"]),
    ],
)
def test_a_runtime_implies_its_base(stored, folder, runtime, base, bootcmd, settings, argv):
    stored(base, run=native(f"{{{runtime}: {{bootcmd: '{bootcmd}'}}}}"))
    resolution = resolve(folder("top", run=f"runtime: {runtime}\nconfig_set: {{go: {settings}}}"))
    (command,) = config_sets.commands(resolution, "go")
    assert expand(command.argv, command.env) == argv


def test_a_base_of_ones_own_implies_nothing():
    run = read_run("runtime: java\nconfig_set: {a: {base: 'openjdk7:java', main: M}}")
    assert run.implied is None
    assert run.sets["a"].env["MAIN"] == "M"


def test_runscript_reads_sets_and_files(folder):
    run = native("{a: {bootcmd: 'runscript /run/b; runscript /s'}, b: {bootcmd: /b}}")
    resolution = resolve(folder("top", run=run, files={"s": "/c\n/d\n"}))
    assert [each.argv for each in config_sets.commands(resolution, "a")] == [
        ("/b",),
        ("/c",),
        ("/d",),
    ]


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (native("{a: {base: 'top:b'}, b: {base: 'top:a'}}"), "cycle: top:b -> top:a -> top:b"),
        (native("{a: {base: 'base:serv'}}"), "did you mean serve?"),
        (native("{a: {base: 'gone:a'}}"), "add gone to `require`"),
        (native("{a: {base: base}}"), "PACKAGE:SET"),
        (native("{a: {bootcmd: /a}}", "othr"), "did you mean other?"),
        (native("{a: {bootcdm: /a}}"), "did you mean bootcmd?"),
        (native("{a: {bootcmd: /a, env: [A=1]}}"), "`key: value`"),
        (native("{../a: {bootcmd: /a}}"), "cannot name a set"),
        (native(""), "there is no set"),
        ("runtime: pyton\nconfig_set: {a: {main: a}}", "did you mean python?"),
        ("runtime: node\nconfig_set: {a: {args: [a]}}", "has no main"),
        ("runtime: node\nconfig_set: {a: {shell: yes, main: a}}", "a shell has no main"),
    ],
)
def test_mistakes_point_into_the_file(stored, folder, run, words):
    def use():
        resolution = resolve(folder("top", require=["base"], run=run))
        return config_sets.run_files(resolution, {}), config_sets.default_sets(resolution)

    stored("base", run=BASE)
    with pytest.raises(UsageError, match=r"meta/run\.yaml:\d") as raised:
        use()
    assert words in raised.value.render()


@given(st.lists(st.text("a1 ;\"'\\:#é-", min_size=1, max_size=5).map(str.strip), max_size=4))
def test_arguments_reach_the_program_as_listed(arguments):
    data = {"runtime": "python", "config_set": {"a": {"main": "/m", "args": arguments}}}
    env = read_run(package_yaml.to_yaml(data).decode()).sets["a"].env
    assert expand(["$MAIN", "$ARGS"], env) == ["/m", *arguments]
