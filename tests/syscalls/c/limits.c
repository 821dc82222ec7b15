/* Resource limits, the stack, and a process's own settings. */
#include "case.h"

#include <setjmp.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#define MIB (1L << 20)

static sigjmp_buf overflowed;

static void on_overflow(int number)
{
    siglongjmp(overflowed, number);
}

static void use_stack(long size)
{
    volatile char block[64 << 10];
    block[0] = 1;
    if (size > 0)
        use_stack(size - sizeof block);
    block[1] = block[0];
}

static bool stack_holds(long size)
{
    if (sigsetjmp(overflowed, 1))
        return false;
    use_stack(size);
    return true;
}

CASE(the_stack_grows_up_to_its_present_limit)
{
    static char spare[1 << 16];
    struct rlimit old, now;
    sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_overflow, .sa_flags = SA_ONSTACK}, NULL);
    getrlimit(RLIMIT_STACK, &old);
    TRY(setrlimit(RLIMIT_STACK, &(struct rlimit){2 * MIB, old.rlim_max}));
    CHECK(stack_holds(MIB)), CHECK(!stack_holds(4 * MIB));
    TRY(setrlimit(RLIMIT_STACK, &(struct rlimit){16 * MIB, old.rlim_max}));
    CHECK(stack_holds(12 * MIB)), CHECK(!stack_holds(20 * MIB));
    TRY(getrlimit(RLIMIT_STACK, &now)), SHOW(now.rlim_cur);
    TRY(setrlimit(RLIMIT_STACK, &old));
    sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL);
}

CASE(the_cpu_limit_counts_the_processs_own_time)
{
    struct rlimit old;
    long seconds = nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) / (1000 * MILLISECOND) ?: 1;
    catch_signal(SIGXCPU);
    getrlimit(RLIMIT_CPU, &old);
    TRY(setrlimit(RLIMIT_CPU, &(struct rlimit){seconds, old.rlim_max}));
    while (!signals_caught)
        continue;
    TRY(setrlimit(RLIMIT_CPU, &old)), SHOW(last_caught.si_code);
}

CASE(settings_read_back)
{
    int number;
    TRY(prctl(PR_SET_DUMPABLE, 0L)), SHOW(prctl(PR_GET_DUMPABLE));
    TRY(prctl(PR_SET_DUMPABLE, 1L)), SHOW(prctl(PR_GET_DUMPABLE));
    TRY(prctl(PR_SET_TIMERSLACK, 1234L)), SHOW(prctl(PR_GET_TIMERSLACK)), TRY(prctl(PR_SET_TIMERSLACK, 0L));
    TRY(prctl(PR_SET_PDEATHSIG, (long)SIGHUP)), TRY(prctl(PR_GET_PDEATHSIG, &number)), SHOW(number);
    TRY(prctl(PR_SET_PDEATHSIG, 0L));
}

CASE(bad_arguments)
{
    struct rusage usage;
    struct rlimit limit;
    TRY(setrlimit(RLIMIT_STACK, &(struct rlimit){2, 1})), TRY(setrlimit(RLIMIT_NOFILE, &(struct rlimit){2, 1}));
    TRY(syscall(SYS_getrlimit, 99, &limit)), TRY(syscall(SYS_setrlimit, RLIMIT_CPU, NULL));
    TRY(syscall(SYS_getrusage, 5, &usage));
    TRY(prctl(PR_SET_DUMPABLE, 3L)), TRY(prctl(PR_SET_PDEATHSIG, 65L));
}
