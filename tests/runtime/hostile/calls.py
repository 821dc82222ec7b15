"""Makes up a hostile guest's calls. Most have the shape that the proxy expects, so that they get
past its first checks, with arguments that aim at the dummies."""

import fcntl
import os
import resource
import signal
import socket
import struct

from osvhpc.runtime.abi import syscalls, wire
from tests.runtime.guest import HERE, NUMBERS, Out

# Each word is a method of Calls, or a buffer as in syscall.tbl, which has the other calls' shapes.
_SHAPES = {
    "read": "fd out=arg2",
    "write": "fd in=arg2",
    "pread64": "fd out=arg2 - small",
    "pwrite64": "fd in=arg2 - small",
    "openat": "fd path open_flags",
    "symlink": "path path",
    "symlinkat": "path fd path",
    "mknod": "path node_type",
    "mknodat": "fd path node_type",
    "renameat2": "fd path fd path small",
    "linkat": "fd path fd path at_flags",
    "newfstatat": "fd path out=144 at_flags",
    "statx": "fd path at_flags - out=256",
    "fchownat": "fd path owner owner at_flags",
    "fchmodat2": "fd path - at_flags",
    "unlinkat": "fd path at_flags",
    "faccessat2": "fd path small at_flags",
    "utimensat": "fd path in=32 at_flags",
    **dict.fromkeys(("chown", "lchown"), "path owner owner"),
    "fchown": "fd owner owner",
    "statfs": "path out=120",
    "fstatfs": "fd out=120",
    "fallocate": "fd small small small",
    "splice": "fd inout=8 fd inout=8 - small",
    "tee": "fd fd - small",
    "ioctl": "fd ioctl_command interface",
    "fcntl": "fd fcntl_command fcntl_argument",
    "socket": "family socket_type small",
    "socketpair": "family socket_type small out=8",
    **dict.fromkeys(("connect", "bind"), "sock address size"),
    **dict.fromkeys(("listen", "shutdown"), "sock small"),
    "getpeername": "sock out=*arg2 inout=4",
    **dict.fromkeys(("setxattr", "lsetxattr"), "path string in=arg3 - small"),
    "fsetxattr": "fd string in=arg3 - small",
    "inotify_add_watch": "fd path small",
    "copy_file_range": "fd inout=8 fd inout=8 - small",
    "setsockopt": "sock small small in=arg4",
    "getsockopt": "sock small small out=*arg4 inout=4",
    "sendto": "sock in=arg2 - send_flags address size",
    "recvfrom": "sock out=arg2 - small out=*arg5 inout=4",
    "sendmsg": "sock in=arg2 - send_flags message_head rights",
    "recvmsg": "sock out=arg2 - small message_head inout=64",
    **dict.fromkeys(("kill", "getpgid", "getsid", "pidfd_open"), "pid small"),
    "setpgid": "pid pid",
    "rt_sigqueueinfo": "pid small in=128",
    "prlimit64": "pid small in=16 out=16",
    **dict.fromkeys(("getpriority", "setpriority", "ioprio_get", "ioprio_set"), "small pid"),
    "clock_gettime": "- out=16",
    "timerfd_settime": "fd small in=32 out=32",
    wire.CALL_CLOSE: "fd",
    wire.CALL_WATCH: "fd events",
    wire.CALL_FLUSH: "fd",
    wire.CALL_RINGS: "- -",
    wire.CALL_LOAD: "fd out=arg2 - small",
    wire.CALL_INTERFACES: "fd out=arg2",
    wire.CALL_STAT_NAMES: "fd names out=576",
    wire.CALL_READ_BOUNCE: "fd - - small small",
    wire.CALL_WRITE_BOUNCE: "fd - - small small",
    wire.CALL_READ_RAM: "fd in=32",
    wire.CALL_WRITE_RAM: "fd in=32",
    wire.CALL_WRITE_CHANGES: "fd in=8 in=8 small",
    wire.CALL_STORE: "fd run in=8 small",
}
_TABLE = {call.name: call for call in syscalls.table()}
SHAPES = {
    name: (call.arguments or "").partition(";")[0].split()
    for name, call in _TABLE.items()
    if call.server in ("host", "both") and name != "sync"  # that would flush the real disks
} | {name: shape.split() for name, shape in _SHAPES.items()}
OPENING = {"openat", "fcntl"} | {
    name for name, call in _TABLE.items() if (call.arguments or "").endswith("opens")
}
PAIRING = {"pipe", "pipe2", "socketpair"}
_WAITING = {
    *("read", "write", "recvfrom", "recvmsg", "sendto", "sendmsg", "connect", "accept", "accept4"),
    *("sendfile", "splice", "tee", "flock", "fcntl", "getrandom"),
    *(wire.CALL_READ_BOUNCE, wire.CALL_WRITE_BOUNCE),
}
_OFTEN = [
    *["openat"] * 40,
    *["socketpair", "sendto", "sendmsg", "inotify_init", "memfd_create", "linkat"] * 2,
    *[wire.CALL_CLOSE, "symlink", "renameat2", "fcntl", "socket", "connect", "read"] * 4,
    *[name for name, shape in SHAPES.items() if "path" in shape],
    *SHAPES,
]
_NAMES = [*["dummy", "folder", "..", "out", "back", "link", "a"] * 3, "b", ".", "", "outside"]
_NAMES += ["work", "work-not", "usr", "lib", "up", "loop", "bin", "tool", "socket1", "x" * 255]
_NEAR = ["dummy", "a", "folder", "folder/dummy", "link", "out/dummy", "back/dummy", "b", "folder/b"]
_PRESENT = ["{work}", "{work}/dummy", "/scratch/a", "/scratch/folder", "/opt", "/opt/dummy", "/"]
_PRESENT += ["/etc", "/etc/hosts", "/usr/lib", "/usr/bin/tool", "/way"]
_ON_DESCRIPTORS = ["fchmod", "fchown", "fsetxattr", "chmod", "utimensat", "fchownat", "fchmodat2"]
_ON_DESCRIPTORS += ["truncate", "openat", "linkat", "setxattr", "utimes"]
_NUMBERS = [0, 0, 1, 2, 8, 64, 0o700, 0o777, 4096, 65536, -1, 2**31, 2**32, 2**63 - 1, 2**63]
_OPEN_FLAGS = [os.O_WRONLY, os.O_RDWR, os.O_CREAT, os.O_TRUNC, os.O_APPEND, os.O_EXCL, os.O_PATH]
_OPEN_FLAGS += [os.O_DIRECTORY, os.O_NOFOLLOW, os.O_TMPFILE, os.O_NONBLOCK, os.O_ASYNC]
_UNBLOCKED = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTTIN, signal.SIGTTOU)


class Calls:
    def __init__(self, random, dummies, proxy):
        self._random, self._dummies, self._pick = random, dummies, random.choice
        self.descriptors = [0, 1, dummies.left_open]
        self.sockets, self.proxies = [0], [proxy]
        self._size = 0
        top, work = dummies.top, dummies.work
        self._starts = [*[""] * 8, "/", "/opt/", "/scratch/", "/way/work/", "/etc/hosts", "/lib/"]
        self._starts += [f"{path}/" for path in (top, work, *dummies.outside, top / "software")]

    def next(self):
        """A call's name, its arguments, and its flags."""
        if self._chance(0.04):
            return self.opening()
        while True:
            name = self._pick(_OFTEN) if self._chance(0.99) else self._random.randrange(470)
            arguments = self._arguments(SHAPES.get(name, ()))
            if self._chance(0.05):
                other = self._pick((self.number, self.path, self.fd, self.address, lambda: Out(8)))
                arguments[self._random.randrange(6)] = other()
            number = NUMBERS.get(name, name)
            if number != NUMBERS["sync"] and not self._ends_proxy(number, arguments):
                waits = name in _WAITING or name not in SHAPES or self._chance(0.2)
                return name, arguments, wire.CALL_BLOCKS * waits | self._pick((0, wire.CALL_OPENS))

    def race(self):
        """Calls that swap a folder with a link to the outside, while others go through it."""
        folder, found = f"{self._dummies.work}/folder", []
        link = f"{self._dummies.work}/{self._pick(('out', 'back'))}"
        for _ in range(12):
            found += [("renameat2", [HERE, folder, HERE, link, 2], wire.CALL_BLOCKS)]
            name = self._pick([name for name, shape in SHAPES.items() if "path" in shape])
            arguments = self._arguments(SHAPES[name])
            arguments[SHAPES[name].index("path")] = folder + self._pick(("", "/dummy"))
            found += [(name, arguments, self._pick((0, wire.CALL_BLOCKS)))]
        return found

    def opening(self):
        """Few random opens succeed, and the calls on descriptors need some that do."""
        path = self._pick(_PRESENT).format(work=self._dummies.work)
        flags = self._pick((os.O_RDONLY, os.O_RDONLY, os.O_RDWR, os.O_PATH)) | os.O_NONBLOCK
        return "openat", [HERE, path, flags], 0

    def opening_own(self):
        return "openat", [HERE, "/scratch/own", os.O_CREAT | os.O_RDWR | os.O_NONBLOCK, 0o600], 0

    def descriptor_race(self):
        """Calls on the newest descriptor, while its number goes to a read-only file."""
        fd, found = self.descriptors[-1], []
        for name in self._random.choices(_ON_DESCRIPTORS, k=3):
            arguments, shape = self._arguments(SHAPES[name]), SHAPES[name]
            if "fd" in shape:
                arguments[shape.index("fd")] = fd
            if "path" in shape:
                arguments[shape.index("path")] = self._pick((*[f"/proc/self/fd/{fd}"] * 2, "", 0))
            found += [(name, arguments, wire.CALL_BLOCKS)]
        read_only = ("openat", [HERE, "/opt/dummy", os.O_RDONLY], 0)
        return [*found, ("umask", [0o22], 0), (wire.CALL_CLOSE, [fd], 0), read_only]

    def _ends_proxy(self, number, arguments):
        """A rank may kill, stop or starve itself, which could not be told from a crash."""
        low = [each % 2**32 if isinstance(each, int) else None for each in arguments]
        if number in (NUMBERS["kill"], NUMBERS["rt_sigqueueinfo"]):
            return low[1] in _UNBLOCKED and low[0] in self.proxies
        if number == NUMBERS["prlimit64"]:
            harmless = (resource.RLIMIT_FSIZE, resource.RLIMIT_CORE)
            return low[0] in (0, *self.proxies) and low[1] not in harmless
        if number == NUMBERS["fcntl"]:
            return low[1] == fcntl.F_SETSIG and low[2] in _UNBLOCKED
        return number == NUMBERS["prctl"] and low[1] in _UNBLOCKED

    def _chance(self, share):
        return self._random.random() < share

    def _arguments(self, shape):
        found = [self.number() for _ in range(6)]
        for index, word in reversed([*enumerate(shape)]):
            way, _, size = word.partition("=")
            if size.isdigit():
                found[index] = self._buffer(way, int(size))
            elif size:
                count = self._pick((0, 1, 16, 100, 512, 4096))
                found[index] = self._buffer(way, count)
                found[int(size[-1])] = Out(4, struct.pack("<I", count)) if "*" in size else count
        for index, word in enumerate(shape):
            if word not in ("-", "flags") and "=" not in word:
                found[index] = getattr(self, word)()
            elif word == "flags":
                found[index] = self._pick((0, os.O_NONBLOCK, os.O_CLOEXEC))
        return found

    def _buffer(self, way, size):
        if self._chance(0.1):
            return 0
        given = self._random.randbytes(size) if self._chance(0.4) else bytes(size)
        return {"in": given, "out": Out(size), "inout": Out(size, given)}[way]

    def number(self):
        return self._pick(_NUMBERS) if self._chance(0.9) else self._random.getrandbits(64)

    def small(self):
        return self._random.randrange(self._pick((1, 1, 3, 8, 70)))

    def _disguised(self, number):
        """The kernel ignores the high half of an int, so a check must too."""
        return number % 2**32 + 2**32 if self._chance(0.05) else number

    def fd(self):
        if self._chance(0.1):
            return self._random.randrange(-1, 12) + self._pick((0, 0, 1000, 1012))
        among = self.descriptors[-8:] if self._chance(0.7) else self.descriptors
        return self._disguised(HERE if self._chance(0.2) else self._pick(among))

    def sock(self):
        return self._pick(self.sockets[-6:]) if self._chance(0.8) else self.fd()

    def pid(self):
        dummy = self._dummies.process.pid
        return self._disguised(self._pick((0, 1, -1, dummy, dummy, -dummy, *self.proxies)))

    def owner(self):
        return self._pick((-1, 0, os.getuid()))

    def path(self):
        start = self._pick(self._starts)
        if self._chance(0.4):
            return start + self._pick((*_NEAR, f"new{self.small()}"))
        if self._chance(0.2):
            process = self._pick(("self", "self", "self", "thread-self", self.pid()))
            part = self._pick((*[f"fd/{self.fd()}"] * 5, "fd", "root", "cwd", "environ", "mem"))
            start = f"/proc/{process}/{part}" + self._pick(("", "/", f"{self._dummies.top}/"))
        count = self._pick((0, 1, 1, 1, 2, 2, 3, 5)) if self._chance(0.995) else 900
        names = self._random.choices(_NAMES, k=count)
        return start + "/".join(names) + self._pick((*[""] * 8, "/", "/."))

    def names(self):
        return "\0".join(self.path() for _ in range(self._random.randrange(1, 6)))

    def string(self):
        handle = f"osvhpc-root:{self.small()}"  # how the proxy names an open file of the root
        return self._pick(("user.a", "user.a", "system.posix_acl_access", handle, self.path()))

    def open_flags(self):
        return sum({*self._random.choices(_OPEN_FLAGS, k=self._pick((0, 0, 1, 1, 2, 3)))})

    def events(self):
        return self._pick((1, 4, 5, self.number())) | self._pick((0, wire.READY_EDGE))

    def at_flags(self):
        return self._pick((0, 0, 0, 0x100, 0x200, 0x400, 0x1000, 0x1100, 0x1400))

    def node_type(self):
        return self._pick((0o010600, 0o020600, 0o060600, 0o100600, 0o140600))

    def ioctl_command(self):
        return self._pick((0x5401, 0x5410, 0x5412, 0x541B, 0x8910, 0x8912, 0x8913, 0x8915))

    def interface(self):
        return Out(40, self._pick((b"lo", b"eth0", b"x" * 40)))

    def fcntl_command(self):
        return self._pick((*range(17), 36, 37, 38, 1025, 1026, 1031, 1033, 1033, 1034))

    def fcntl_argument(self):
        lock = Out(32, struct.pack("<2i", self._pick((0, 1)), self._dummies.process.pid))
        return self._pick((self.pid(), self.small(), 2, os.O_ASYNC, lock))

    def family(self):
        return self._pick((*[socket.AF_UNIX, socket.AF_INET] * 3, socket.AF_INET6, self.small()))

    def socket_type(self):
        return self._pick((1, 1, 2, 3, 5)) | self._pick((0, socket.SOCK_NONBLOCK))

    def send_flags(self):
        return self._pick((0, 0, socket.MSG_FASTOPEN, socket.MSG_OOB, self.number()))

    def address(self):
        own = struct.pack("<H", socket.AF_UNIX) + self.path().encode()
        found = self._pick((*self._dummies.addresses, own, bytes(16), b""))
        self._size = len(found)
        return found or 0

    def size(self):
        """That of the last address."""
        return self._size

    def message_head(self):
        address = self._pick((b"", self.address() or b""))
        return Out(144, struct.pack("<4I128s", len(address), 0, 0, 0, address))

    def rights(self):
        size = self._pick((20, 24, 24, self.number() % 2**64))
        return struct.pack("<Q2i2I", size, 1, 1, self.fd() % 2**32, self.fd() % 2**32)

    def run(self):
        return wire.STORE_RUN.pack(self.number() % 2**32, 8)
