"""A stand-in for RHEL 8's kernel: the system calls that Linux gained after 4.18 give ENOSYS.

As a program, it runs its arguments that way. The filter is inherited by all that they start.
"""

import ctypes
import errno
import os
import struct
import sys

FIRST_MISSING = 424  # pidfd_send_signal; pidfd_open, clone3, close_range and the rest follow
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD, JUMP_IF_AT_LEAST, RETURN = 0x20, 0x35, 0x06
ERRNO, ALLOW = 0x00050000, 0x7FFF0000
COMMAND = [sys.executable, "-I", __file__]


def take_away_new_calls():
    steps = [
        (LOAD, 0, 0, 0),
        (JUMP_IF_AT_LEAST, 0, 1, FIRST_MISSING),
        (RETURN, 0, 0, ERRNO | errno.ENOSYS),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
    assert prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, program, 0, 0) == 0


if __name__ == "__main__":
    take_away_new_calls()
    os.execvp(sys.argv[1], sys.argv[1:])
