"""The seed of a cloud guest, and the user's metadata in it."""

import base64
import contextlib
import io
import os
import subprocess
from dataclasses import replace

import pycdlib
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from osvhpc.core.config.options import CloudOptions
from osvhpc.core.errors import UsageError
from osvhpc.guests.cloud import metadata, seed, ssh
from osvhpc.guests.cloud.seed import Account, Mount, Seed

ALLOWED = CloudOptions().metadata_keys
AWKWARD = os.fsdecode(b"a b'\"$(id)`id`\n#: {\xc3\xa9\xff")


@pytest.fixture
def plain(tmp_path):
    account = Account("ada", 4321, "staff", 8765, "/home/ada")
    return Seed("vnode-1", account, ssh.job_keys(tmp_path), (), (), (), {}, {}, {})


def written(described):
    user_data = yaml.safe_load(seed.documents(described)["user-data"])
    return {each["path"]: base64.b64decode(each["content"]) for each in user_data["write_files"]}


def read(folder, data):
    (folder / "meta.yaml").write_bytes(data)
    return metadata.read(str(folder / "meta.yaml"), ALLOWED)


def test_the_disk_holds_the_documents_and_the_runtime(plain, tmp_path):
    seed.write(plain, {"/osvhpc/runtime": __file__}, tmp_path / "seed.iso")
    disk = pycdlib.PyCdlib()
    disk.open(str(tmp_path / "seed.iso"))

    def content(name):
        disk.get_file_from_iso_fp(data := io.BytesIO(), rr_path=name)
        return data.getvalue()

    assert disk.pvd.volume_identifier.strip() == b"cidata"
    assert content("/user-data").startswith(b"#cloud-config\n")
    assert yaml.safe_load(content("/meta-data"))["local-hostname"] == "vnode-1"
    assert content("/osvhpc/runtime").startswith(b'"""The seed')
    disk.close()


def test_a_job_has_one_set_of_keys_and_another_job_has_another(tmp_path, home):
    assert ssh.job_keys(tmp_path) == ssh.job_keys(tmp_path)
    assert ssh.job_keys(tmp_path).host_public != ssh.job_keys(home).host_public


def test_the_environment_stays_text(plain):
    profile = written(replace(plain, environment={"PBS_JOBNAME": AWKWARD, "PBS_a;b": "x"}))
    script = profile["/etc/profile.d/osvhpc-job.sh"] + b'printf %s "$PBS_JOBNAME"'
    assert subprocess.check_output(["sh", "-ec", script]) == os.fsencode(AWKWARD)


def test_a_mounts_folder_stays_text(plain, tmp_path):
    (tmp_path / "mount").write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
    (tmp_path / "mount").chmod(0o755)
    target = f"{tmp_path}/{AWKWARD}"
    files = written(replace(plain, mounts=(Mount("server:/a b", target, "nfs", "ro"),)))
    env = {"PATH": f"{tmp_path}:{os.defpath}"}
    words = subprocess.check_output(["sh", "-c", files[f"{seed.SCRIPTS}/mount"]], env=env)
    assert os.fsdecode(words).split("\0") == ["-t", "nfs", "-o", "ro", "server:/a b", target, ""]


def test_the_node_file_has_a_line_to_a_slot(plain):
    files = written(replace(plain, number=1, guests=(("vnode-1", 1, 2), ("vnode-2", 2, 1))))
    assert files[seed.NODE_FILE] == b"vnode-1\nvnode-1\nvnode-2\n"


def test_the_users_items_follow_ours(plain, tmp_path):
    theirs = read(tmp_path, b"#cloud-config\nruncmd: [date]\ntimezone: UTC\nbootcmd:\n")
    ours, merged = seed.user_data(plain), seed.user_data(replace(plain, users_own=theirs))
    assert merged == ours | {"runcmd": [*ours["runcmd"], "date"], "timezone": "UTC"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\r\n", "\n---\n", "\n...\n"])
def test_metadata_as_editors_save_it(tmp_path, encoding, ending):
    assert read(tmp_path, f"runcmd: [é]{ending}".encode(encoding)) == {"runcmd": ["é"]}


def test_values_stay_as_they_were_typed(tmp_path):
    text = b"runcmd: [true, [sleep, 010, no, 1:30]]\n"
    text += b"write_files: [{path: /a, content: 1.10, permissions: 0644, append: yes, owner: }]"
    assert read(tmp_path, text) == {
        "runcmd": ["true", ["sleep", "010", "no", "1:30"]],
        "write_files": [{"path": "/a", "content": "1.10", "permissions": "0644", "append": True}],
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"runcmd: []\nusers: []", r"meta.yaml:2: .* not allow the key 'users'"),
        (b"<<: {ssh_pwauth: true}", "not allow the key 'ssh_pwauth'"),
        (b"runcmd: [a]\nruncmd: [b]", "given twice"),
        (b"#!/bin/sh\necho hello", "must hold `key: value` lines"),
        (b"runcmd: date", "runcmd in the metadata has the wrong form"),
        (b"runcmd:\n- echo a: b", r"meta.yaml:2: .*not a command"),
        (b"timezone: !!python/name:os.system", "constructor"),
    ],
)
def test_metadata_that_is_refused(plain, tmp_path, text, words):
    with pytest.raises(UsageError, match=words):
        seed.user_data(replace(plain, users_own=read(tmp_path, text)))


PIECES = ["runcmd", "users", "write_files", ": ", "\n", "- ", " ", "[", "]", "{", "}", "&a ", "*a"]


@given(st.lists(st.sampled_from([*PIECES, "2026-13-01", "!!int ", "<<", "? ", "~", "---"])))
def test_any_metadata_is_refused_or_within_the_allowed_keys(plain, tmp_path, pieces):
    with contextlib.suppress(UsageError):
        theirs = read(tmp_path, "".join(["runcmd: ", *pieces]).encode())
        assert theirs.keys() <= set(ALLOWED)
        assert yaml.safe_load(seed.documents(replace(plain, users_own=theirs))["user-data"])
