"""Stand-ins for QEMUs and CPUs that cannot be had here. Each is a script around the real QEMU."""

import shutil

_SCRIPT = """\
#!/bin/bash
words=()
for word; do
    {rewrite}
    words+=("$word")
    previous=$word
done
{end}
exec -a {name} {real} "${{words[@]}}"
"""
# The machines of QEMU 3.1 are the last without PVH.
_RHEL = """\
case $word in
    ivshmem*|virtio-9p*|-fsdev|-virtfs|microvm*)
        echo "qemu-kvm: $word is not in this build" >&2; exit 1;;
    pc|pc,*) word=pc-i440fx-3.1${word#pc};;
    esac"""
_RHELS_DEVICES = (
    """[ "$*" != "-device help" ] || { %s -device help | grep -Ev 'ivshmem|9p'; exit; }"""
)
_AVX512 = "avx512f=on,avx512bw=on,avx512dq=on,avx512vl=on,avx512cd=on,x-force-features=on"


def _write(folder, name, rewrite, end=""):
    real = shutil.which("qemu-system-x86_64")
    path = folder / name
    path.write_text(
        _SCRIPT.format(rewrite=rewrite, end=end.replace("%s", real), name=name, real=real)
    )
    path.chmod(0o755)
    return str(path)


def rhel(folder):
    """RHEL's qemu-kvm: no ivshmem, no 9p and no PVH."""
    return _write(folder, "qemu-kvm", _RHEL, _RHELS_DEVICES)


def with_cpu(folder, word):
    """WORD is the shell's word for -cpu's value, in which $word is what osvhpc gave."""
    rewrite = f'[ "$previous" != -cpu ] || [ "$word" = help ] || word={word}'
    return _write(folder, "qemu-system-x86_64", rewrite)


def offering_avx512(folder, *, hideable=True):
    """CPUID offers AVX-512, which the emulator cannot execute."""
    return with_cpu(folder, f"$word,{_AVX512}" if hideable else f"max,{_AVX512}")
