import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpirun_shim import hydra
from osvhpc.core.errors import UsageError

PROXY = "<proxy>"


def placed(line, *needed):
    return " ".join(hydra.place(line.split(), [PROXY], needed)).replace(PROXY, "@")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a", "@ a"),
        ("-n 2 a -n 3", "-n 2 @ a -n 3"),
        ("--NP=2 -l a", "-np 2 -l @ a"),
        ("-n 1 a x : -wdir a -n 2 b", "-n 1 @ a x : -wdir a -n 2 @ b"),
        ("-genv A b c", "-genv A b @ c"),
        ("-genv A=b c", "-genv A=b @ c"),
        ("-genv=A b=1 c", "-genv A b=1 @ c"),
        ("-env A : c", "-env A : @ c"),
        ("-env A -n c", "-env A -n @ c"),
        ("-bind-to -help", "-bind-to -help"),
        ("bin/osvhpc exec a : osvhpc b", "bin/osvhpc exec a : @ osvhpc b"),
        ("--version", "-version"),
    ],
)
def test_the_proxy_goes_before_each_program(line, expected):
    assert placed(line) == expected


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-genvnone a", "-genvlist X,Y @ a"),
        ("-genvlist A,B a", "-genvlist A,B,X,Y @ a"),
        ("a : -envnone b", "@ a : -envlist X,Y @ b"),
        ("-envlist=A a", "-envlist A,X,Y @ a"),
    ],
)
def test_the_proxys_variables_are_let_through(line, expected):
    assert placed(line, "X", "Y") == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-novel 1 a", "-novel is not one of"),
        ("a : -n2 b", "-n2 is not one of"),
        ("-- a", "-- is not one of"),
        ("-l=a b", "takes no value"),
        ("-n", "lacks a value"),
        ("-genv A", "lacks a value"),
    ],
)
def test_what_cannot_be_placed_is_refused(line, cause):
    with pytest.raises(UsageError, match=cause):
        placed(line)


def command_line(folder, *words, **env):
    mpiexec = str(folder / "bin/mpiexec")
    return hydra.command_line(mpiexec, words, {"HOME": str(folder), **env}, ["@"], ["X"])[1:]


@pytest.mark.parametrize(
    "name", ["flag", "variable", ".mpiexec.hydra.conf", "etc/mpiexec.hydra.conf"]
)
def test_a_configuration_file_may_hold_options_but_no_program(tmp_path, name):
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    words = ("-configfile", str(path), "a") if name == "flag" else ("a",)
    env = {"HYDRA_CONFIG_FILE": str(path)} if name == "variable" else {}
    path.write_text("# a comment\n-genv A b\n")
    assert command_line(tmp_path, *words, **env)[-2:] == ["@", "a"]
    path.write_text("-genv A b\n-n 1 other\n")
    with pytest.raises(UsageError, match="cannot put a program"):
        command_line(tmp_path, *words, **env)


def test_variables_are_let_through_when_the_environment_holds_them_back(tmp_path):
    assert command_line(tmp_path, "a", HYDRA_ENV="none") == ["-genvlist", "X", "@", "a"]
    assert command_line(tmp_path, "-genvall", "a", HYDRA_ENV="none") == ["-genvall", "@", "a"]


WORDS = st.sampled_from(["a", "-n", "2", "./b c", "", "-genv", "é"])


@st.composite
def options(draw):
    """As a user may write it, and plainly."""
    name = draw(st.sampled_from(sorted(hydra.OPTIONS)))
    values = [draw(WORDS | st.just(":")) for _ in range(hydra.OPTIONS[name])]
    if len(values) == 2 and draw(st.booleans()):
        values = ["=".join(values)]
    spelled = draw(st.sampled_from(["-", "--"])) + draw(st.sampled_from([name, name.upper()]))
    joined = values and draw(st.booleans())
    written = [f"{spelled}={values[0]}", *values[1:]] if joined else [spelled, *values]
    return written, [f"-{name}", *values]


PARTS = st.tuples(
    st.lists(options(), max_size=4), st.sampled_from(["a", "n", "x=y"]), st.lists(WORDS)
)


@given(st.lists(PARTS, min_size=1, max_size=3))
def test_every_program_gets_one_proxy_and_keeps_its_words(parts):
    line, expected = [], []
    for given_options, program, arguments in parts:
        line += [":", *(w for written, _ in given_options for w in written), program, *arguments]
        expected += [":", *(w for _, plain in given_options for w in plain)]
        expected += [PROXY, program, *arguments]
    assert hydra.place(line[1:], [PROXY], ()) == expected[1:]


@given(st.lists(WORDS | st.sampled_from([":", "-l", "-", "-env=", "-n=", "A=b"]), max_size=8))
def test_any_line_is_refused_or_leaves_no_program_bare(words):
    try:
        result = hydra.place(words, [PROXY], ())
    except UsageError:
        return
    assert all(command[0] == PROXY for _, command in hydra._parts(result) if command)
