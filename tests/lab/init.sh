#!/busybox sh
# The lab node's first process. Its root is the host's, cached, under a layer in memory that takes
# all writes. /settings, which node.py writes, has the paths that depend on the host.
set -e
export PATH=/bin
/busybox mkdir -p /bin /proc /new /lab
/busybox mount -t proc proc /proc
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t tmpfs -o size=75% lab /lab
mkdir /lab/system /lab/own /lab/live
mount -t virtiofs system /lab/system
mount -t virtiofs own /lab/own

# xino=off keeps the host's inode numbers, by which osvhpc's caches know a file.
layers=0
layer() {
    mkdir -p /lab/upper$((layers += 1)) /lab/work$layers /lab/lower$layers
    mount -o bind "$1" /lab/lower$layers
    chown "$(stat -c %u:%g "$1")" /lab/upper$layers
    chmod "$(stat -c %a "$1")" /lab/upper$layers
    mount -t overlay overlay "$2" \
        -o xino=off,lowerdir=/lab/lower$layers,upperdir=/lab/upper$layers,workdir=/lab/work$layers
}
reachable() {
    while [ "$1" ]; do
        set -- "${1%/*}"
        chmod o+rx "/new$1"
    done
}
own() {
    reachable "$1"
    layer "/lab/own$1" "/new$1"
}
share() {
    mountpoint -q /lab/live || mount -t virtiofs live /lab/live
    reachable "$1"
    mount -o bind "/lab/live$1" "/new$1"
}

layer /lab/system /new
mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t debugfs debugfs /new/sys/kernel/debug
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts -o ptmxmode=666 devpts /new/dev/pts
mount -t tmpfs shm /new/dev/shm
mount -t tmpfs -o mode=755,size=75% run /new/run
mkdir -m 1777 /new/run/tmp
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
hostname lab
ip link set lo up
# It leads nowhere. Open MPI's TCP needs an interface besides the loopback.
ip link show dummy0 >/dev/null 2>&1 || ip link add dummy0 type dummy
ip address add 192.0.2.1/24 dev dummy0
ip link set dummy0 up
. /settings
# The shell stays the first process, since it waits for orphans.
exec switch_root /new /bin/sh -c '"$@"; exit' sh "$@"
