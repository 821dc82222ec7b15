"""A sandbox's folders, and around them the files, servers and process that it was not given."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import struct
import subprocess
from pathlib import Path

from osvhpc.composer.roots.root_file import RootFile
from osvhpc.guests.view import View
from tests.runtime.test_root import Rooted

SECRET = "never-to-be-seen"
"""It is in the outside's contents, names and links, and in its process's environment."""
SECRET_TIME = 0x5EC2E75EC2
"""When the outside's files were last changed, by which their status is known in a reply."""
MARKS = (SECRET.encode(), struct.pack("<q", SECRET_TIME))
_LIBC = ctypes.CDLL(None)
_ALL_EVENTS = 0xFFF


def _tree(folder):
    return [folder, *sorted(folder.rglob("*"))]


def _fill(folder, text):
    (folder / "folder").mkdir(parents=True)
    for name in ("dummy", "folder/dummy", "a"):
        (folder / name).write_text(text)


def _status(path):
    """Any change to a file, its names or its attributes moves its ctime."""
    found = path.lstat()
    return found.st_ino, found.st_mode, found.st_nlink, found.st_size, found.st_ctime_ns


class Dummies(contextlib.ExitStack):
    def __init__(self, top):
        super().__init__()
        self.top, self._rooted = top, Rooted(top)
        self.work = self._rooted.work
        self.outside = [top / "outside", top / "work-not"]  # the second starts like one inside
        for folder in self.outside:
            _fill(folder, SECRET)
            (folder / SECRET).touch()
            (folder / "link").symlink_to(SECRET)
        for name in ("work", "scratch", "software", "fixed", "given"):
            _fill(top / name, name)
        for folder in (self.work, top / "scratch", top / "software"):
            (folder / "out").symlink_to(self.outside[0])
            (folder / "back").symlink_to("../outside")
            (folder / "link").symlink_to(self.outside[0] / "dummy")
        self.launcher = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self._servers, self.addresses = [], [self._address(self.launcher)]
        # First, or the other UDP server could be given this port.
        self._serve(socket.AF_INET, socket.SOCK_DGRAM, self.launcher.getsockname())
        for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            self._serve(socket.AF_INET, kind, ("127.0.0.1", 0))
            self._serve(socket.AF_UNIX, kind, f"{self.outside[0]}/socket{kind}")
            self._serve(socket.AF_UNIX, kind, f"\0dummy{kind}")
        self.process = self.enter_context(self._start_process())
        self.left_open = os.open(self.outside[0], os.O_DIRECTORY)
        """The proxy inherits it, as from a careless launcher."""
        self.callback(os.close, self.left_open)
        self._watch()

    @staticmethod
    def _address(server):
        family, name = struct.pack("<H", server.family), server.getsockname()
        if server.family == socket.AF_UNIX:
            return family + os.fsencode(name)
        return family + struct.pack(">H4s8x", name[1], socket.inet_aton(name[0]))

    def _serve(self, family, kind, name):
        server = self.enter_context(socket.socket(family, kind))
        server.bind(name)
        if kind == socket.SOCK_STREAM:
            server.listen()
        self._servers.append(server)
        self.addresses.append(self._address(server))

    @staticmethod
    def _start_process():
        """It blocks all signals, so that any that is sent stays in sight."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        process = subprocess.Popen(["/bin/cat"], env={SECRET: SECRET}, **pipes)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
        process.stdin.write(b"?")
        process.stdout.read(1)
        return process

    def _watch(self):
        hidden = [path for folder in self.outside for path in _tree(folder)]
        for path in hidden:
            os.utime(path, (SECRET_TIME, SECRET_TIME), follow_symlinks=False)
        fixed = [path for name in ("software", "fixed", "given") for path in _tree(self.top / name)]
        self._kept = [self.top, self._rooted.file, *hidden, *fixed]
        self._events = _LIBC.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.callback(os.close, self._events)
        for path in hidden:
            if not path.is_symlink():
                assert _LIBC.inotify_add_watch(self._events, bytes(path), _ALL_EVENTS) > 0
        self._before = self._state()

    def _state(self):
        pid = self.process.pid
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        process = [line for line in lines if line.startswith(("SigPnd", "ShdPnd", "NSpgid"))]
        process += [Path(f"/proc/{pid}/limits").read_text(), os.getpriority(os.PRIO_PROCESS, pid)]
        process += [self.process.poll(), _LIBC.syscall(252, 1, pid)]  # ioprio_get
        files = {str(path): os.path.lexists(path) and _status(path) for path in self._kept}
        return {"the process": process, **files}

    def view(self, gives_too_much=False):
        """Among the binds are a single file, and a read-only folder inside a writable one."""
        writable = {str(self.work): str(self.work), "/scratch": f"{self.top}/scratch"}
        writable |= {"/way/work": str(self.work)}
        binds = {"/opt": f"{self.top}/software", "/scratch/folder": f"{self.top}/fixed"}
        binds |= {"/etc/hosts": f"{self.top}/given/a", "/proc/self/fd": "/proc/self/fd"}
        port = self.launcher.getsockname()[1]
        if gives_too_much:
            writable[str(self.outside[0])] = str(self.outside[0])
            port = self._servers[1].getsockname()[1]
        root = RootFile(str(self._rooted.file))
        return View(
            root, (), binds | writable, writable=frozenset(writable.values()), launcher_port=port
        )

    def harm(self):
        """What has been done to them."""
        now = self._state()
        found = [f"{name} has changed" for name in now if now[name] != self._before[name]]
        ready = select.select([self._events, *self._servers], [], [], 0)[0]
        found += ["a file was opened or touched"] * (self._events in ready)
        return found + ["a server was reached" for each in ready if each != self._events]
