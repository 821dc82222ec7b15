/* Runs a script on Linux, which is the oracle. */
#include <errno.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "machine.h"

void machine_start(void)
{
    /* The sanitizer has its own handlers and signal stack, and a new rank has neither. */
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
}

long machine_call(long number, const uint64_t arg[6])
{
    long result = syscall(number, arg[0], arg[1], arg[2], arg[3], arg[4], arg[5]);
    return result == -1 ? -errno : result;
}

void machine_store(uint64_t address, uint64_t value)
{
    *(volatile uint64_t *)address = value;
}

void machine_signal(int number)
{
    kill(getpid(), number);
}

void machine_switch(int thread)
{
    (void)thread;
    abort();
}

/* The kernel makes these copies, so that a page's protection gives an error and no signal. */
int machine_probe(uint64_t address, uint64_t *value)
{
    if (syscall(SYS_pwrite64, scratch, address, 8, 0) != 8)
        return PROT_NONE;
    *value = *(uint64_t *)address;
    return PROT_READ | (syscall(SYS_pread64, scratch, address, 8, 0) == 8 ? PROT_WRITE : 0);
}

void machine_end(void)
{
}
