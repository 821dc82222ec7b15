"""What the agent asks of a guest for a debugger, by POST /debug. header.py gives it to C too."""

from __future__ import annotations

from osvhpc.runtime.abi.wire import Record

# SIZE bytes of data follow it, unless the operation is DEBUG_READ.
COMMAND = Record(
    "debug_command", "uint32_t operation", "uint32_t process", "uint64_t address", "uint64_t size"
)
DEBUG_LIST = 0  # for a pid in /ranks, gives a THREAD with the id and name of each of its processes
DEBUG_ATTACH = 1  # gives the program's path, a NUL, and the auxiliary vector
DEBUG_THREADS = 2  # gives a THREAD for each. With none left, the result is the wait status
DEBUG_STOP = 3  # the same, after asking all to stop
DEBUG_READ = 4
DEBUG_WRITE = 5  # also to memory that the process may only read
DEBUG_SET_REGISTERS = 6  # takes a THREAD
DEBUG_RESUME = 7  # takes an ACTION for each thread that is to run
DEBUG_DETACH = 8  # the same, but all run
DEBUG_KILL = 9

THREAD = Record(
    "debug_thread",
    "uint32_t id",
    "uint32_t signal",  # that it has stopped for, or 0
    "uint32_t stopped",
    "uint32_t unused",
    "uint8_t name[16]",
    "uint64_t registers[27]",  # struct user_regs_struct; all 0 if they cannot be had
    "uint8_t fpu[512]",  # as FXSAVE stores it
)
ACTION = Record("debug_action", "uint32_t thread", "uint32_t signal", "uint32_t step")
