"""Metrics, the dashboard and the report, judged by promtool and by parsers of their formats."""

import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.errors import UsageError
from osvhpc.telemetry import charts, metrics, report, status, text
from tests.guests import STRICT
from tests.unit.ledgers import AWKWARD, Made, rank, running

names = st.text(st.sampled_from(AWKWARD + "\r\t\0\x9b\u202e\u2028") | st.characters(codec="utf-8"))
TAG = r"(?:[^\\, =\n]|\\[, =])+"
FIELD = r"[a-z_]+=[0-9.e-]+i?"
INFLUX_LINE = re.compile(rf"osvhpc_[a-z]+(,[a-z_]+={TAG})+ {FIELD}(,{FIELD})* [0-9]{{19}}")


def promtool(*words, stdin=""):
    if not shutil.which("promtool"):
        (pytest.fail if STRICT else pytest.skip)("promtool is missing: install Debian's prometheus")
    done = subprocess.run(["promtool", *words], input=stdin, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)
        self.close()

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def untag(value):
    return unquote(re.sub(r"\\(.)", r"\1", value), errors="surrogateescape")


@given(names.filter(bool))
def test_an_influx_tag_can_be_read_back(name):
    assert re.fullmatch(TAG, value := metrics.tag_value(name))
    assert untag(value) == name


@given(names)
def test_a_label_is_one_quoted_string(name):
    assert re.fullmatch(r'([^"\\]|\\["\\n])*', value := metrics.label_value(name))
    assert json.loads(f'"{value}"').split("\n") == list(map(text.plain, name.split("\n")))


@given(names)
def test_no_text_becomes_markup_or_drives_a_terminal(name):
    page = Page(charts.escape(name))
    assert (page.tags, page.text) == ([], text.plain(name))
    assert text.plain(name).isprintable()
    assert re.sub("[\n\t]", "", text.console(name)).isprintable()


def test_a_console_keeps_its_words():
    assert text.console("\x1bc\x1b[2J[\x1b[0;32m OK \x1b[0m]\tup\r\n") == "[ OK ]\tup\n"


@given(st.lists(st.tuples(st.floats(0.001, 50), st.integers(0, 10**6)), min_size=1))
def test_the_area_under_a_rate_is_the_total(steps):
    counts = [(0.0, 0)]
    for seconds, more in steps:
        counts.append((counts[-1][0] + seconds, counts[-1][1] + more))
    line = report.rates(counts, 1)
    area = sum((b[0] - a[0]) * a[1] for a, b in zip(line[::2], line[1::2], strict=True))
    assert area == pytest.approx(counts[-1][1])


def test_promtool_accepts_every_metric(cli):
    running(name=AWKWARD)
    Made("job2", "").event(5, "job-end", status=0)
    shown = cli("metrics", "--all").stdout
    promtool("check", "metrics", stdin=shown)
    assert re.findall(r"^# TYPE (\S+)", shown, re.M) == [metric.name for metric in metrics.ALL]
    series = [line.rpartition(" ")[0] for line in shown.splitlines() if line[0] != "#"]
    assert len(series) == len(set(series))
    assert all('job_id="job' in each and 'user="ann"' in each for each in series)


def test_influx_lines_carry_the_history(cli):
    running(name=AWKWARD)
    shown = cli("metrics", "job1", "--format", "influx", "--history").stdout
    assert all(map(INFLUX_LINE.fullmatch, shown.splitlines()))
    assert set(map(untag, re.findall(f"job_name=({TAG})", shown))) == {AWKWARD}
    assert re.findall(r"^osvhpc_rank.*cpu_seconds=([0-9]+)", shown, re.M) == ["5", "10", "10"]


def test_a_file_is_replaced_whole(cli, tmp_path):
    running()
    (path := tmp_path / "osvhpc.prom").write_text("old")
    with path.open() as reader:
        cli("metrics", "-o", path)
        assert reader.read() == "old"
    assert "osvhpc_job_info" in path.read_text()
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(UsageError, match="no folder"):
        cli("metrics", "-o", tmp_path / "missing/osvhpc.prom")


def test_each_query_of_the_dashboard_finds_data(cli, tmp_path):
    running()
    exported = cli("metrics").stdout
    board = json.loads(cli("metrics", "--dashboard").stdout)
    targets = [target for panel in board["panels"] for target in panel["targets"]]
    labels = set(re.findall(r'(\w+)="', exported))
    assert set(re.findall(r"\{\{(\w+)\}\}", str(targets))) <= labels
    for variable in board["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+).*, (\w+)\)", variable["query"]).groups()
        assert re.search(rf"^{name}.*\b{label}=", exported, re.M)
    queries = [
        re.sub(r"\$(user|job)", ".*", target["expr"]).replace("$__rate_interval", "5m")
        for target in targets
    ]
    lines = [line.rpartition(" ") for line in exported.splitlines() if line[0] != "#"]
    found = {"eval_time": "5m", "exp_samples": [{"value": 1}]}
    test = {
        "interval": "1m",
        "input_series": [{"series": series, "values": "1+1x6"} for series, _, _ in lines],
        "promql_expr_test": [{"expr": f"count({query}) > bool 0"} | found for query in queries],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


def test_the_report_stands_alone_and_keeps_names_as_text(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    book = running(name=AWKWARD)
    book.event(30, "failure", message=AWKWARD)
    book.phase(40, "migrate", 2, to=AWKWARD, pause=0.1)
    page = Page((tmp_path / cli("report", "job1").stdout.strip()).read_text())
    assert text.plain(AWKWARD) in page.text
    assert not any(tag == "script" or {"src", "href"} & set(attrs) for tag, attrs in page.tags)
    assert not re.search(r"url\(|@import", page.text)
    assert [tag for tag, _ in page.tags].count("polyline") == 8
    kinds = {attrs["class"] for tag, attrs in page.tags if tag == "rect"}
    assert kinds == {"boot", "start", "run", "migrate"}


def test_the_timeline_shows_a_suspension():
    book = running()
    book.phase(22, "suspend", 2)
    book.phase(33, "resume", 3)
    book.phase(50, "run", 48, pids=[7])
    book.event(50, "ranks-end", guest="g1", ranks=[rank(7, 30)])
    spans = report.spans(status.of("job1"))["g1"]
    long = {(s.kind, round(s.start), round(s.end)) for s in spans if s.end - s.start > 5}
    assert long == {("suspended", 22, 30), ("run", 2, 50)}


def test_a_job_with_no_events_has_a_report(cli):
    Made(name="empty")
    assert "empty" in Page(cli("report", "job1", "-o", "-").stdout).text
