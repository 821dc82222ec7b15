"""A cluster in namespaces: a head and its nodes, which share /home and /srv and nothing else.

Each has its own network, host name, processes, /tmp and /run. None has a route to anywhere else.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.batch import software
from tests.guests import KEEP, STRICT
from tests.vm.harness import SLOWNESS
from tests.vm.witness import systems_in

USER, UID, HOME = "alice", 4242, "/home/alice"
HEAD = "head"
PATIENCE = 200 * SLOWNESS
_YIELD = "OMPI_MCA_mpi_yield_when_idle"  # no node knows that the others use its cores
_PRIVATE = "/tmp /var/tmp /run /dev/shm /var/spool"


def wait_for(condition, seconds=PATIENCE, explain=str):
    """Each look starts processes, so they are few."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s\n{explain()}"
        time.sleep(0.3)
    return result


def installation(system, daemon):
    """The folder that holds SYSTEM's bin and sbin. DAEMON is a program that only it has."""
    variable = f"OSVHPC_TEST_{system.upper()}"
    if prefix := os.environ.get(variable):
        return Path(prefix)
    if not (found := shutil.which(daemon)):
        reason = f"there is no {system}: put {daemon} on PATH, or set {variable} to its prefix"
        (pytest.fail if STRICT else pytest.skip)(reason)
    return Path(found).parents[1]


@dataclass
class Job:
    cluster: "Cluster"
    id: str
    folder: Path
    """Where it was submitted from, as the tests see it."""

    def status(self):
        """None until it has ended."""
        return self.cluster.status(self.id)

    def wait(self, seconds=PATIENCE):
        wait_for(lambda: self.status() is not None, seconds, self.describe)
        return self.status()

    def cancel(self):
        self.cluster.run(self.cluster.CANCEL, self.id)

    def ended(self, seconds=PATIENCE):
        """Its status, once its output has come back too."""
        status = self.wait(seconds)
        wait_for(lambda: list(self.folder.glob("*.e[0-9]*")), 30, self.describe)
        return status

    def _output(self, letter):
        paths = sorted(self.folder.glob(f"*.{letter}{self.id.partition('.')[0].strip('[]')}*"))
        return "".join(path.read_text(errors="replace") for path in paths)

    @property
    def stdout(self):
        return self._output("o")

    @property
    def stderr(self):
        return self._output("e")

    @property
    def systems(self):
        """What each of its ranks ran on."""
        jobs = self.cluster.local(HOME) / ".local/state/osvhpc/jobs"
        return systems_in((jobs / self.id / "events").glob("*.jsonl"))

    def describe(self):
        return f"job {self.id}\n{self.stdout}\n{self.stderr}\n{self.cluster.queue()}"

    def await_files(self, *names):
        def there():
            found = all((self.folder / name).exists() for name in names)
            assert found or self.status() is None, self.describe()
            return found

        wait_for(there, explain=self.describe)


class Cluster:
    """A subclass adds a batch system: CANCEL, start(), status(), queue() and await_idle()."""

    path = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"

    def __init__(self, folder, count=2):
        self.folder = folder
        self.nodes = [f"n{number}" for number in range(1, count + 1)]
        self.addresses = {name: f"10.77.0.{n}" for n, name in enumerate([HEAD, *self.nodes], 1)}
        self.pids = {}
        self._holders = {}
        self._stack = contextlib.ExitStack()
        self._folders = 0
        self._cut = set()

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._stack.callback(os.umask, umask := os.umask(0o022))
            self._lay_out()
            for name in self.addresses:
                self._boot(name)
            self._wire()
            self.start()
            os.umask(umask)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def files(self):
        """More files for /etc, by name."""
        return {}

    def confinement(self, name):
        """What goes before the command that makes a node's namespaces, and what ends its script."""
        return [], ""

    def _lay_out(self):
        for name in ("etc", "srv/etc/osvhpc", "srv/etc/slurm", "srv/logs", f".{HOME}"):
            (self.folder / name).mkdir(parents=True)
        self._mounts = software.install(self.folder / "srv")
        hosts = {"localhost": "127.0.0.1", **self.addresses}
        etc = {
            "passwd": Path("/etc/passwd").read_text() + f"{USER}:x:{UID}:{UID}::{HOME}:/bin/sh\n",
            "group": Path("/etc/group").read_text() + f"{USER}:x:{UID}:\n",
            "hosts": "".join(f"{address} {name}\n" for name, address in hosts.items()),
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "resolv.conf": "",
            "profile": f"export PATH={software.BIN}:{self.path} {_YIELD}=1\n",
            **self.files(),
        }
        for name, text in etc.items():
            (self.folder / "etc" / name).write_text(text)
        for name in ("osvhpc", "slurm"):
            (self.folder / "etc" / name).symlink_to(f"/srv/etc/{name}")
        store = self.local(f"{HOME}/.local/share/osvhpc")
        store.mkdir(parents=True)
        for name in ("kernels", "linux"):
            if f"store/{name}" in self._mounts:
                (store / name).symlink_to(f"/srv/store/{name}")
        if KEEP:  # compiling the runtime again would take minutes in the lab node
            kept, own = Path(KEEP, "cluster-runtime"), self.local(f"{HOME}/.cache/osvhpc/runtime")
            kept.mkdir(exist_ok=True)
            shutil.copytree(kept, own)
            self._stack.callback(shutil.copytree, own, kept, dirs_exist_ok=True)
        self.give(self.local(HOME))
        self.configure()

    def _boot(self, name):
        folder, (before, last) = shlex.quote(str(self.folder)), self.confinement(name)
        binds = [shlex.join([str(path), f"/srv/{at}"]) for at, path in self._mounts.items()]
        script = f"""
            hostname {name}; ip link set lo up; cd {folder}
            mount --bind srv /srv
            {"; ".join(f"mount --bind -o ro {each}" for each in binds)}
            mount --bind home /home
            mount -t overlay -o lowerdir=etc:/etc none /etc
            mount -t sysfs none /sys
            cd /
            for each in {_PRIVATE}; do mount -t tmpfs none $each; done
            chmod 755 /run /var/spool
            mkdir -p /dev/net; mount -t tmpfs -o mode=755 none /dev/net
            mknod -m 666 /dev/net/tun c 10 200
            {last}
            exec {software.BIN}/python -I -S -c "$0"
        """
        spaces = ("--net", "--uts", "--ipc", "--mount", "--pid", "--mount-proc", "--kill-child")
        init = Path(__file__).with_name("node_init.py").read_text()
        process = subprocess.Popen(
            [*before, "unshare", *spaces, "sh", "-ec", script, init],
            env={"PATH": self.path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._holders[name] = self._stack.enter_context(process)
        assert process.stdout.readline() == b"up\n", f"{name} did not come up"
        (self.pids[name],) = [
            pid for pid, fields in _statuses().items() if int(fields["PPid"]) == process.pid
        ]

    def _wire(self):
        """Each node reaches the head's switch through a bridge of its own, br0."""
        up = "ip link add br0 type bridge mcast_snooping 0; ip link set br0 up"
        for name, address in self.addresses.items():
            self.shell(f"{up}; ip address add {address}/24 dev br0", name)
        for name in self.nodes:
            ends = (name, "netns", self.pids[HEAD], "type", "veth", "peer", "name", "eth0")
            add = ["ip", "link", "add", "name", *ends, "netns", self.pids[name]]
            subprocess.run(["unshare", "--net", *map(str, add)], check=True)
            self.shell(f"ip link set {name} master br0 up")
            self.shell("ip link set eth0 master br0 up", name)

    def command(self, *words, node=HEAD, root=False, cwd=None, env=None):
        """What runs WORDS on NODE, for Popen."""
        assert self._holders[node].poll() is None, f"{node} is gone, and its pid may be another's"
        name, home = ("root", "/") if root else (USER, HOME)
        given = {"PATH": f"{software.BIN}:{self.path}", "HOME": home, "SHELL": "/bin/sh"}
        given |= {"USER": name, "LOGNAME": name, "LANG": "C.UTF-8", _YIELD: "1", **(env or {})}
        enter = ["nsenter", "-t", self.pids[node], "--mount", "--uts", "--ipc", "--net", "--pid"]
        enter += ["--cgroup"] * bool(self.confinement(node)[0])
        enter += [] if root else ["--setuid", UID, "--setgid", UID]
        start = ["env", "-i", "-C", self.inside(cwd or home), *map("=".join, given.items())]
        return list(map(str, [*enter, *start, *words]))

    def run(self, *words, check=True, stdin="", **where):
        done = subprocess.run(
            self.command(*words, **where),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert not (check and done.returncode), f"{words}: {done.stdout}{done.stderr}"
        return done

    def shell(self, script, node=HEAD):
        """Runs SCRIPT as root, and returns its output."""
        return self.run("sh", "-ec", script, node=node, root=True).stdout

    def daemon(self, node, *words):
        log = f"/srv/logs/{node}-{Path(words[0]).name}.log"
        self.shell(f"setsid -f {shlex.join(words)} </dev/null >>{log} 2>&1", node)

    def local(self, path):
        """Where the tests find PATH, which is under /home or /srv on the nodes."""
        return self.folder / Path(path).relative_to("/")

    def inside(self, path):
        path = Path(path)
        return "/" / path.relative_to(self.folder) if path.is_relative_to(self.folder) else path

    def give(self, path):
        subprocess.run(["chown", "-hR", f"{UID}:{UID}", path], check=True)

    def run_folder(self, name="work"):
        """A new folder of the user's."""
        self._folders += 1
        folder = self.local(HOME) / f"{name}{self._folders}"
        folder.mkdir()
        self.give(folder)
        return folder

    def configure(self, **settings):
        """Writes the site's config file anew."""
        accel = os.environ.get("OSVHPC_TEST_ACCEL", "tcg")
        record = {"accel": accel, "boot_timeout": 150 * SLOWNESS, "vm": {"ram": "1G"}, **settings}
        (path := self.local("/srv/etc/osvhpc/config.yaml")).write_text(json.dumps(record))
        path.chmod(0o644)

    def submit(
        self, script, *options, folder=None, name="job.sh", command="vsub", env=None, arguments=()
    ):
        folder = folder or self.run_folder()
        (folder / name).write_text(script)
        self.give(folder)
        done = self.run(command, *options, name, *arguments, cwd=folder, env=env)
        return Job(self, done.stdout.strip(), folder)

    def cut(self, node):
        self._cut.add(node)
        self.shell(f"ip link set {node} nomaster")

    def mend(self):
        """Undoes every cut, and says whether there was one."""
        nodes, self._cut = self._cut, set()
        for node in nodes:
            self.shell(f"ip link set {node} master br0")
        return bool(nodes)

    def processes(self, node):
        """Command lines of NODE's live processes, by the pid that the tests can signal."""
        space, found = os.readlink(f"/proc/{self.pids[node]}/ns/pid"), {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns/pid") == space:
                    line = os.fsdecode((process / "cmdline").read_bytes()).replace("\0", " ")
                    found |= {int(process.name): line} if line else {}
        return found

    def pids_of(self, text, node):
        return {pid for pid, line in self.processes(node).items() if text in line}

    def end(self, text, node):
        """Kills NODE's processes whose command line has TEXT."""
        pids = self.pids_of(text, node)
        assert pids, self.processes(node)
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def leftovers(self):
        """All that a job could have left on any node."""
        look = """
            find /tmp/osvhpc-* /run/osvhpc /dev/shm -mindepth 1 ! -name .lock 2>/dev/null || true
            ip -brief link | grep '^ov' || true
            grep osvhpc /proc/mounts || true
            nft list tables
        """
        found, owners = [], _statuses()
        for node in self.nodes:
            found += [f"{node}: {line}" for line in self.shell(look, node).splitlines()]
            for pid, line in self.processes(node).items():
                if "osvhpc" in line or str(UID) in owners.get(pid, {}).get("Uid", "").split():
                    found.append(f"{node}: {line}")
        return found

    def assert_clean(self, seconds=30):
        wait_for(lambda: not self.leftovers(), seconds, lambda: "\n".join(self.leftovers()))


def _statuses():
    found = {}
    for path in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            lines = os.fsdecode(path.read_bytes()).splitlines()
            found[int(path.parent.name)] = dict(line.partition(":")[::2] for line in lines)
    return found
