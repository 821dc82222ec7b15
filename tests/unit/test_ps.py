"""`ps`, `console` and `gc`, on ledgers whose agents are alive, dead or out of reach."""

import asyncio
import json
import socket
import threading
from pathlib import Path

import pytest

from osvhpc.core import places
from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.job.state import saves
from osvhpc.net import connections
from osvhpc.net.connections import Address
from tests.unit.ledgers import AWKWARD, Made, age, rank, running

DAY = 24 * 3600


@pytest.fixture
def ps(cli):
    return lambda *words: json.loads(cli("ps", "--json", *words).stdout)


@pytest.fixture
def refusing():
    """The address of an agent on another node that has died."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield Address("127.0.0.1", "", taken.getsockname()[1], "token")


@pytest.fixture
def answering(tmp_path):
    """The address of an agent on another node that lives."""

    async def serve(line, _):
        await line.send(done=True)

    async def listen():
        return connections.Listener("127.0.0.1", tmp_path / "agent", serve, tcp=True)

    loop = asyncio.new_event_loop()
    listener = loop.run_until_complete(listen())
    (thread := threading.Thread(target=loop.run_forever)).start()
    yield listener.address
    asyncio.run_coroutine_threadsafe(listener.close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def states(listed):
    return {job["id"]: job["state"] for job in listed}


def test_only_jobs_with_a_live_agent_are_running(ps, refusing, answering, tmp_path):
    with socket.socket(socket.AF_UNIX) as closed:
        closed.bind(str(tmp_path / "dead"))
    age(Made("answers").agent(answering), DAY)
    Made("beats").agent(state="suspended")
    Made("new", ago=0)
    Made("refuses").agent(refusing)
    Made("port-reused").agent(answering._replace(token="another"))
    Made("dead-here").agent(Address(socket.gethostname(), str(tmp_path / "dead"), 0, "token"))
    Made("swept").agent().unlink()
    age(Made("silent").agent(), 60)
    live = {"answers": "running", "beats": "suspended", "new": "starting"}
    assert states(ps()) == live
    lost = dict.fromkeys(["refuses", "port-reused", "dead-here", "swept"], "lost")
    assert states(ps("--all")) == live | lost | {"silent": "unreachable"}


def test_an_ended_job_has_its_status_and_no_gauges(ps):
    book = running()
    book.agent_path("far").unlink()
    book.event(30, "job-end", status=4)
    (job,) = ps("job1")
    assert (job["state"], job["status"], round(job["seconds"])) == ("ended", 4, 30)
    assert job["guests"][0]["cpu_seconds"] == 20
    assert "memory_bytes" not in job["guests"][0]


def test_totals_go_on_over_a_move_and_a_second_launch(ps):
    book = running()
    book.event(25, "qemu-end", guest="g1", cpu_seconds=25)
    book.agent(node="spare")
    book.event(35, "ranks-end", guest="g1", ranks=[rank(7, 15)])
    book.sample(40, 3, [rank(7, 12), rank(8, 2)], node="spare")
    (guest,) = ps()[0]["guests"]
    assert (guest["node"], guest["cpu_seconds"], guest["memory_bytes"]) == ("spare", 28, 3)
    assert [(each["cpu_seconds"], each["running"]) for each in guest["ranks"]] == [(17, True)]


def test_damaged_files_hide_no_job(ps):
    book = running()
    (Made("other").folder / "job.json").write_text("{")
    for name in ("agents/far.1.json", "samples/x.latest", "events/x.jsonl"):
        (book.folder / name).write_text('{"time": 1')
    assert states(ps("--all")) == {"job1": "running"}


def test_a_name_stays_text(cli, ps):
    running(name=AWKWARD)
    assert ps()[0]["name"] == AWKWARD
    for words, count in [((), 2), (("job1",), 8)]:
        shown = cli("ps", *words).stdout.splitlines()
        assert len(shown) == count
        assert all(line.isprintable() for line in shown)
        assert "\\n\\x1b[31m<script>" in shown[1]


def test_console_says_what_is_wrong(cli):
    book = running()
    with pytest.raises(UsageError, match="no job 'job2'"):
        cli("console", "job2")
    with pytest.raises(UsageError, match="no guest 'g2'"):
        cli("console", "job1", "g2")
    with pytest.raises(OsvhpcError, match="on far alone"):
        cli("console", "job1")
    book.agent_path("far").unlink()
    with pytest.raises(OsvhpcError, match="not running"):
        cli("console", "job1")


def litter(book):
    """What goes if the job is dead, and then a save that never does."""
    job = book.folder.name
    saves.commit(job, committed := saves.begin(job), [], restartable=True)
    for name in ("disks", "keys"):
        (book.folder / name).mkdir()
    return [book.folder / "disks", book.folder / "keys", saves.begin(job)], committed


def test_gc_takes_only_what_dead_jobs_left(cli, refusing, answering):
    dead, live, silent, new = Made("dead"), Made("live"), Made("silent"), Made("new", ago=0)
    gone, committed = litter(dead)
    gone += [dead.agent(refusing), Path(places.running(), "job-1")]
    gone[-1].mkdir()
    kept = [live.agent(answering), live.agent(refusing, node="other"), silent.agent()]
    for book in (live, silent, new):
        kept += litter(book)[0]
        age(book.folder, 9 * DAY)
    result = cli("gc")
    assert sorted(result.stdout.splitlines()) == sorted(f"removed {path}" for path in gone)
    assert "kept job silent" in result.stderr
    assert not any(path.exists() for path in gone)
    assert cli("gc", "--older-than", 1).stdout == ""
    assert cli("gc", "--older-than", 0).stdout == f"removed {dead.folder}\n"
    assert all(path.exists() for path in [*kept, committed])
    assert saves.find("dead").folder == committed


def test_gc_keeps_what_it_cannot_judge(cli):
    first, requeued = Made("21"), Made("21-2", batch_id="21")
    requeued.agent()
    unsure, committed = litter(Made("damaged"))
    (committed.parent / "save.json").write_text("{")
    unclaimed, forgotten = saves.begin("unclaimed"), saves.begin("forgotten")
    age(forgotten.parent, 2 * DAY)
    cli("gc", "--older-than", 0)
    assert all(path.exists() for path in (first.folder, unsure[-1], committed, unclaimed))
    assert not forgotten.exists()
