"""Runs inside the lab node: sets up its user and devices, then runs the host's commands.

Requests and replies are lines of JSON on a virtio port. Only the standard library is imported,
since every import is slow here.
"""

import base64
import json
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup/lab")


def prepend(path, line):
    Path(path).write_bytes(os.fsencode(f"{line}\n") + Path(path).read_bytes())


def mount(kind, path, options="defaults"):
    os.makedirs(path, exist_ok=True)
    subprocess.run(["/bin/mount", "-t", kind, "-o", options, kind, path], check=True)


def delegate_cgroup(user):
    """The user gets a subtree with all controllers, as a batch system or systemd would give."""
    mount("cgroup2", CGROUP.parent)
    (CGROUP / "commands").mkdir(parents=True)
    for folder in (CGROUP.parent, CGROUP):
        (folder / "cgroup.subtree_control").write_text("+cpu +cpuset +memory +pids +hugetlb")
    for name in ("", "cgroup.procs", "cgroup.subtree_control", "commands", "commands/cgroup.procs"):
        os.chown(CGROUP / name, *user)
    (CGROUP / "commands/cgroup.procs").write_text("0")


def set_up(user, home, features):
    prepend("/etc/passwd", f"lab:x:{user[0]}:{user[1]}::{home}:/bin/sh")
    prepend("/etc/group", f"lab:x:{user[1]}:")
    prepend("/etc/hosts", "127.0.0.1 localhost lab")
    os.chmod("/dev/kvm", 0o666)  # as on most distributions
    devices = []
    if "huge_pages" in features:
        mount("hugetlbfs", "/dev/hugepages", "mode=1777")
        Path("/proc/sys/vm/hugetlb_shm_group").write_text(str(user[1]))
    if "cgroups" in features:
        delegate_cgroup(user)
    if "vhost_net" in features:
        devices += ["/dev/vhost-net", "/dev/net/tun"]
    if "iommu" in features:
        Path("/sys/bus/pci/drivers/vfio-pci/new_id").write_text("1234 11e8")  # QEMU's `edu`
        devices += Path("/dev/vfio").glob("[0-9]*")
    for device in devices:
        os.chown(device, *user)


def run(request, user, send):
    rights = {} if request["root"] else {"user": user[0], "group": user[1], "extra_groups": []}
    # The shell reports a missing program or folder in the usual way.
    words = ["/bin/sh", "-c", 'cd "$1" && shift && exec "$@"', "lab", request["cwd"]]
    with subprocess.Popen(
        [*words, *request["words"]],
        env=request["env"],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        **rights,
    ) as process:
        streams = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
        deadline = time.monotonic() + (request["timeout"] or float("inf"))
        while streams:
            ended = process.poll() is not None
            ready = select.select(list(streams), [], [], 0 if ended else 1)[0]
            if ended and not ready:  # something that it left running holds the pipes
                break
            if not ended and time.monotonic() > deadline:
                os.killpg(process.pid, signal.SIGKILL)
            for fd in ready:
                if data := os.read(fd, 1 << 16):
                    send({streams[fd]: base64.b64encode(data).decode()})
                else:
                    del streams[fd]
    send({"status": process.returncode})


def main(user, home, features):
    set_up(user, home, features)
    (name,) = Path("/sys/class/virtio-ports").iterdir()
    fd = os.open(f"/dev/{name.name}", os.O_RDWR)
    with open(fd, "rb", closefd=False) as requests, open(fd, "w") as replies:

        def send(reply):
            print(json.dumps(reply), file=replies, flush=True)

        send({"status": 0})
        for line in requests:
            run(json.loads(line), user, send)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
