import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import UsageError
from osvhpc.packages.mpm.cmdline import Command, expand, parse, quote


@pytest.mark.parametrize(
    ("line", "commands"),
    [
        ("  /a  b ", [(("/a", "b"), ";")]),
        ("/a;/b & /c&! /d!", [(("/a",), ";"), (("/b",), "&"), (("/c",), "&!"), (("/d",), "!")]),
        ('/a "b; c" "" \\n\\"', [(("/a", "b; c", "", '\n"'), ";")]),
        ("/a x=\"b c\" 'd e'", [(("/a", 'x="b', 'c"', "'d", "e'"), ";")]),
        ('/a "open \\q', [(("/a", '"open', "\\q"), ";")]),
        (" ;; ", []),
    ],
)
def test_words_and_separators(line, commands):
    assert [(each.argv, each.ending) for each in parse(line)] == commands


def test_leading_options():
    line = r"--env=A=x\ y --env=B?=no --env=C?=$A&z --cwd=/case --redirect=>>/log --verbose /a $A"
    env = {"A": "x y", "B": "given", "C": "x y&z"}
    assert parse(line, {"B": "given"}) == [
        Command(("/a", "$A"), env, "/case", ">>/log", ";", ("--verbose",))
    ]


def test_scripts_share_one_environment():
    scripts = {"/one": "--env=A?=1 /a\r\n--env=B=2 /b &\n", "/two": "--env=A?=9 /c"}
    found = parse("runscript /one; runscript /two;", scripts=scripts.get)
    both = {"A": "1", "B": "2"}
    assert [(c.argv[0], c.env) for c in found] == [("/a", {"A": "1"}), ("/b", both), ("/c", both)]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--evn=A=1 /a", "did you mean --env?"),
        ("--env=A /a", "sets nothing"),
        ("--cwd /a", "has no path"),
        ("runscript", "takes one file"),
        ("runscript /absent", "no script '/absent'"),
        ("runscript /self", "/self -> /self"),
        ("runscript /wide", "more than 1000 commands"),
    ],
)
def test_mistakes(line, words):
    scripts = {"/self": "runscript /self", "/wide": "runscript /row;" * 50, "/row": "/a;" * 50}
    with pytest.raises(UsageError) as raised:
        parse(line, scripts=scripts.get)
    assert words in raised.value.render()


def test_expansion():
    env = {"EMPTY": "", "ARGS": '-a "b c"', "X": "5 m"}
    argv = ["/a", "$EMPTY", "$UNSET", "$ARGS", "-Xms$X", "${X}/b", "$", ""]
    assert expand(argv, env) == ["/a", "-a", "b c", "-Xms5 m", "5 m/b", "$", ""]


@given(st.lists(st.text("ab ;&!\"'\\\n\t\r$-né\xa0\x1c", max_size=6), max_size=5))
def test_quoted_words_read_back(words):
    text = " ".join(map(quote, words))
    assert [each.argv for each in parse(f"/program {text}")] == [("/program", *words)]
    assert expand(["$ARGS"], {"ARGS": text}) == words
