"""The runtime's REST routes, in a real guest of each kind."""

import asyncio
import os
import subprocess

import pytest

from osvhpc.core.config import settings
from osvhpc.core.ranks import RankRequest
from osvhpc.guests import choose, layout
from osvhpc.guests.plan import GuestRequest, Place
from osvhpc.guests.running import RunningGuest
from osvhpc.vm import qemu
from osvhpc.vm.process import Process
from osvhpc.vm.spec import MachineSpec
from plm_osvrest.client import RestClient, RestError
from tests.vm.harness import Job

NOBODY = 65534
AWKWARD = "a b&c=d%41+größe"


async def unwired(machine):
    pass


async def refusal(call):
    with pytest.raises(RestError) as caught:
        await call
    return caught.value.code


@pytest.fixture
def with_guest(quick_guest, tmp_path, monkeypatch):
    for name, value in quick_guest.env.items():
        monkeypatch.setenv(name, value)
    chosen = settings.load(quick_guest.flags[1])
    script = RankRequest(1, 0, False, "", None, ["true"], {}, "/", 0o22, [0], [], [], 0, 0)
    machine = MachineSpec(qemu.find_qemu(chosen.qemu), chosen.accel, 1, 256 << 20, 2)
    seats = layout.plan([[0]], 1, [0])
    request = GuestRequest(
        (script,), chosen, seats, machine, Place("v"), tmp_path, print, idle=True
    )

    async def run(check):
        plan = choose.prepare(request)
        guest = RunningGuest(request, plan, Process(plan.machine, tmp_path), unwired)
        try:
            await guest.boot()
            await check(guest)
        finally:
            await guest.close()

    return lambda check: asyncio.run(run(check))


def test_routes(with_guest):
    async def check(guest):
        client = guest.client
        name = await client.json("GET", "/os/name")
        assert name in guest.plan.title
        assert 128 << 20 < await client.json("GET", "/os/memory/total") <= 256 << 20

        await client.json("POST", "/env/GIVEN", [("val", AWKWARD)])
        assert await client.json("GET", "/env/GIVEN") == AWKWARD
        assert f"GIVEN={AWKWARD}" in await client.json("GET", "/env/")
        await client.json("DELETE", "/env/GIVEN")
        assert await refusal(client.json("GET", "/env/GIVEN")) in (400, 404)

        path, data = f"{'/tmp' if name == 'OSv' else '/dev/shm'}/{AWKWARD}", bytes(range(256)) * 999
        await client.request("POST", f"/file/{path}", body=data)
        assert await client.read_file(path) == data
        await client.request("DELETE", f"/file/{path}", [("op", "DELETE")])
        assert await client.read_file(path) is None

        assert await client.json("GET", "/ranks") == []
        assert await refusal(client.start_rank([("pid", 7)])) == 400
        assert await refusal(client.rank_status(7)) == 404
        assert await refusal(client.json("GET", "/nothing")) == 404
        if name == "OSv":
            assert await refusal(client.json("PUT", "/app/", [("command", "/absent")])) == 404
            assert await client.json("GET", "/app/finished", [("tid", 99999)]) == "1"

        secret = guest.machine.process.secret
        for wrong in (None, secret[:-1], secret + "0"):
            async with RestClient(guest.machine.process.rest_connection.dup(), wrong) as stranger:
                assert await refusal(stranger.json("POST", "/os/poweroff")) == 401
        assert await client.version()

    with_guest(check)


@pytest.mark.skipif(os.geteuid(), reason="only root can act as another user")
def test_another_user_has_no_way_in(quick_guest, programs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("open")
    with Job(quick_guest, folder, "-np", 1, programs / "ranks", "wait") as job:
        job.await_files("ready-0")
        ours = [job.pid_of("qemu-system"), job.agent]
        # From inside the folder, so that only osvhpc's own rights stand in the way.
        folder.chmod(0o755)
        private = job.private_folder.relative_to(folder)
        for path in (private, *(f"/proc/{pid}/fd" for pid in ours)):
            look = subprocess.run(["ls", path], cwd=folder, user=NOBODY, capture_output=True)
            assert b"Permission denied" in look.stderr
        sockets = subprocess.check_output(["ss", "-Hlnp", "-A", "inet,unix"], text=True)
        listening = [
            line for line in sockets.splitlines() if any(f"pid={p}," in line for p in ours)
        ]
        assert [line for line in listening if not line.startswith("u_str") or "@" in line] == []
        assert job.finish()[0] == 0
