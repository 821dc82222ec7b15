"""The guest's YAML reader, built for the host, with PyYAML as its oracle."""

import subprocess

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.guests.toolchain import SOURCES
from tests.unit import native

# Prints the tree as Python would read it, or the line of the fault.
DRIVER = r"""
#include <stdio.h>
#include "init/yaml.h"
static void show_text(const char *text) {
    for (printf("b'"); *text; text++) printf("\\x%02x", (uint8_t)*text);
    printf("'.decode()");
}
static void show(const struct yaml *node) {
    if (node->kind <= YAML_TEXT)
        return node->kind ? show_text(node->text.data) : (void)printf("None");
    putchar(node->kind == YAML_MAP ? '{' : '[');
    for (const struct yaml *item = node->first; item; item = item->next, putchar(','))
        item->key ? show_text(item->key), putchar(':') : 0, show(item);
    putchar(node->kind == YAML_MAP ? '}' : ']');
}
int main(void) {
    struct buffer text = {0};
    const char *problem;
    int line;
    buffer_read_file(&text, "/dev/stdin");
    struct yaml *root = yaml_parse(text.data, &line, &problem);
    root ? show(root) : (void)printf("%d", line);
}
"""
texts = st.lists(st.sampled_from([*"ab -:#'\"\\\n\t[]{},é計😀&*|>?", "long word " * 9]), max_size=8)
texts = texts.map("".join)
keys = st.text("ab /-é:", min_size=1, max_size=4)
values = st.recursive(
    texts | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    sources = (SOURCES / "osv/init/yaml.c", SOURCES / "common/util.c")
    flags = ("-D_GNU_SOURCE", f"-iquote{SOURCES / 'osv'}", f"-I{SOURCES / 'common'}")
    path = tmp_path_factory.mktemp("yaml") / "read"
    program = native.program(path, DRIVER, *flags, *sources, "-fsanitize=address")

    def run(text):
        env = {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.check_output([program], input=text.encode(), env=env, timeout=60)

    return run


@given(st.dictionaries(keys, values, max_size=4), st.sampled_from([None, "|", '"']), st.booleans())
def test_what_pyyaml_writes_reads_back(read, tree, style, flow):
    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data):
            return True

    def text(dumper, value):
        return dumper.represent_scalar(
            "tag:yaml.org,2002:str", value, style * ("\n" in value) or None
        )

    if style:
        Dumper.add_representer(str, text)
    written = yaml.dump(tree, Dumper=Dumper, default_flow_style=flow, allow_unicode=flow)
    assert eval(read(written)) == tree, written


@given(texts)
def test_any_text_is_read_or_refused(read, text):
    assert read(f"a:\n - {text}\n{text}")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff#cloud-config\r\n---\r\na:   # note\r\n- [x, 'y']\r\n-   b: c d\r\n    e:\r\n",
        "#cloud-config\ra: b\rc: d\r",
        "a: >\n  one\n  two\n\n  three\nb: |-\n  x\n\nc: http://h:1/p#q\n",
    ],
)
def test_as_people_write_it(read, text):
    assert eval(read(text)) == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a:\n\tb: c", 2),
        ("a: b\nc: d: e", 2),
        ("a: b\n\nc: *d", 3),
        ("a: b\na: c", 2),
        ("a:\n  b: c\n d: e", 3),
        ("a: " + "[" * 5000, 1),
    ],
    ids=["tab", "colon", "alias", "twice", "indent", "deep"],
)
def test_a_fault_has_its_line(read, text, line):
    assert read(text) == b"%d" % line
