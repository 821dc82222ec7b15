"""The store of saved jobs."""

import json
import stat

import pytest

from osvhpc.core.errors import OsvhpcError, UsageError
from osvhpc.core.ranks import RankRequest
from osvhpc.job.snapshot.proxies import outputs
from osvhpc.job.snapshot.proxies.transcripts import Transcript
from osvhpc.job.state import saves

GUESTS = [{"number": 1, "files": {"state": {"name": "1.state", "size": 5, "sha256": ""}}}]


def saved(job, data):
    (folder := saves.begin(job)).joinpath("1.state").write_bytes(data)
    saves.commit(job, folder, GUESTS, restartable=True)
    return folder


def test_the_last_good_save_stays_until_the_next_is_whole(home):
    first = saved("21.server", b"first")
    unfinished = saves.begin("21.server")
    assert saves.find("21").folder == first
    for folder in (unfinished, first):
        saves.abandon(folder)
    assert (unfinished.exists(), first.exists()) == (False, True)
    waiting = saves.begin("21.server")
    second = saved("21.server", b"later")
    assert waiting.exists(), "another save was under way"
    assert [(save.folder, save.size) for save in saves.listed()] == [(second, 5)]
    assert not first.exists()
    saves.clear_unfinished("21.server")
    assert (waiting.exists(), second.exists()) == (False, True)
    saves.delete("21")
    with pytest.raises(UsageError, match="no saved state"):
        saves.find("21")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "damaged"),
        ("[]", "damaged"),
        (json.dumps({"format": saves.FORMAT + 1}), "newer osvhpc"),
    ],
)
def test_a_record_that_cannot_be_read(home, text, words):
    (saved("7", b"").parent / "save.json").write_text(text)
    with pytest.raises(OsvhpcError, match=words):
        saves.find("7")
    saves.delete("7")
    assert saves.listed() == []


def test_a_job_id_cannot_leave_the_store(home):
    assert saves.begin("../../x").parents[1].name == "saves"


def test_a_record_of_format_1_opens(home):
    record = {"format": 1, "job": "7", "saved_at": 1.5, "restartable": True, "guests": GUESTS}
    folder = saves.begin("7")
    (folder.parent / "save.json").write_text(json.dumps(record | {"files": folder.name}))
    assert saves.latest("7") == saves.Save("7", 1.5, folder, GUESTS, restartable=True)


def test_a_restored_jobs_save_replaces_its_forebears_and_answers_to_their_ids(home):
    saved("21.server", b"first")
    for job, before in ("22.server", ["21.server"]), ("23.server", ["21.server", "22.server"]):
        saves.commit(job, folder := saves.begin(job), GUESTS, restartable=True, continues=before)
    assert [save.job for save in saves.listed()] == ["23.server"]
    assert {saves.latest(word).folder for word in ("21", "22.server", "23")} == {folder}
    with pytest.raises(UsageError, match="no saved state"):
        saves.latest("2")


@pytest.mark.parametrize(
    ("env", "mode", "held"),
    [
        ({"SLURM_SRUN_COMM_PORT": "9"}, stat.S_IFIFO, 6),
        ({"SLURM_SRUN_COMM_PORT": "9"}, stat.S_IFCHR, 0),
        ({"SLURM_SRUN_COMM_PORT": "9", "OMPI_COMM_WORLD_RANK": "0"}, stat.S_IFIFO, 0),
        ({"PRTE_LAUNCHED": "1"}, stat.S_IFCHR, 1030),
    ],
    ids=["srun", "srun --unbuffered", "Open MPI 4", "Open MPI 5"],
)
def test_how_much_of_a_line_each_launcher_holds_back(env, mode, held):
    rank = RankRequest(1, 0, True, "", None, [], env, "/", 0, [], [(1, 0, mode, 0, 0)], [], 0, 0)
    notes = Transcript(b"", b"", True, 0, set(), {}, (b"a" * 1030, b""))
    assert outputs.held_lines(rank, notes) == (b"a" * held, b"")
