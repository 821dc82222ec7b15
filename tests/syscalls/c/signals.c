/* Sending and queueing signals. tests/runtime/test_signals.py has masks and handlers' frames. */
#include "case.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/resource.h>

CASE(every_signal_can_be_caught)
{
    for (int number = 1; number <= SIGRTMAX; number++) {
        if (number == SIGKILL || number == SIGSTOP || (number > SIGSYS && number < SIGRTMIN))
            continue;
        catch_signal(number);
        kill(getpid(), number);
    }
    SHOW(signals_caught), SHOW(last_caught.si_signo);
}

CASE(a_signal_to_the_own_group_comes_once_and_before_kill_returns)
{
    if (getpgrp() != getpid())
        setpgid(0, 0);
    catch_signal(SIGWINCH);
    TRY(kill(0, SIGWINCH)), SHOW(signals_caught);
    TRY(killpg(getpgrp(), SIGWINCH)), SHOW(signals_caught);
    usleep(50000);
    SHOW(signals_caught);
}

CASE(a_value_is_queued_for_one_thread)
{
    catch_signal(SIGRTMAX);
    SHOW(pthread_sigqueue(pthread_self(), SIGRTMAX, (union sigval){.sival_int = 7}));
    SHOW(signals_caught), SHOW(last_caught.si_code), SHOW(last_caught.si_value.sival_int);
}

CASE(the_queue_has_a_limit)
{
    struct rlimit old;
    getrlimit(RLIMIT_SIGPENDING, &old);
    sigprocmask(SIG_BLOCK, only(SIGRTMIN), NULL);
    TRY(setrlimit(RLIMIT_SIGPENDING, &(struct rlimit){0, old.rlim_max}));
    TRY(sigqueue(getpid(), SIGRTMIN, (union sigval){0}));
    TRY(setrlimit(RLIMIT_SIGPENDING, &old));
    TRY(sigqueue(getpid(), SIGRTMIN, (union sigval){0}));
}

CASE(stopping_and_continuing_cancel_each_other)
{
    sigset_t pending;
    sigprocmask(SIG_BLOCK, only(SIGTSTP), NULL), sigprocmask(SIG_BLOCK, only(SIGCONT), NULL);
    raise(SIGTSTP), raise(SIGCONT), sigpending(&pending);
    SHOW(sigismember(&pending, SIGTSTP)), SHOW(sigismember(&pending, SIGCONT));
    raise(SIGTSTP), sigpending(&pending);
    SHOW(sigismember(&pending, SIGTSTP)), SHOW(sigismember(&pending, SIGCONT));
}

CASE(a_handlers_mask_cannot_hold_sigkill)
{
    struct sigaction action = {.sa_handler = SIG_IGN, .sa_mask = *only(SIGKILL)};
    sigaction(SIGUSR1, &action, NULL), sigaction(SIGUSR1, NULL, &action);
    SHOW(sigismember(&action.sa_mask, SIGKILL));
}

static volatile bool waited;

static void *wait_in_three_ways(void *unused)
{
    struct timespec time = {0, 60 * MILLISECOND};
    sigprocmask(SIG_UNBLOCK, only(SIGWINCH), NULL);
    TRY(nanosleep(&time, NULL)), TRY(poll(NULL, 0, 60));
    TRY(syscall(SYS_futex, &(int){0}, FUTEX_WAIT, 0, &time));
    waited = true;
    return unused;
}

/* SIGWINCH does nothing by default, but is queued because the first thread blocks it. */
CASE(a_signal_without_a_handler_does_not_prolong_a_wait)
{
    pthread_t thread;
    sigprocmask(SIG_BLOCK, only(SIGWINCH), NULL);
    pthread_create(&thread, NULL, wait_in_three_ways, NULL);
    for (; !waited; usleep(1000))
        kill(getpid(), SIGWINCH);
    pthread_join(thread, NULL);
}

CASE(bad_arguments)
{
    TRY(syscall(SYS_tkill, 0, 0)), TRY(syscall(SYS_tgkill, getpid(), -1, 0));
    TRY(syscall(SYS_tgkill, getpid(), own_tid(), 65));
    TRY(syscall(SYS_rt_sigpending, only(1), 9)), TRY(syscall(SYS_rt_sigsuspend, only(1), 4));
    TRY(syscall(SYS_rt_sigtimedwait, only(1), NULL, NULL, 4));
}

CASE(a_long_queue_keeps_its_order)
{
    sigset_t both = *only(SIGRTMIN);
    int in_order = 0;
    sigaddset(&both, SIGRTMIN + 1);
    sigprocmask(SIG_BLOCK, &both, NULL);
    for (int i = 0; i < 200; i++)
        sigqueue(getpid(), SIGRTMIN + 1 - i % 2, (union sigval){.sival_int = i});
    for (int i = 0; i < 200; i++) /* the odd ones have the lower number */
        in_order += sigwaitinfo(&both, &last_caught) > 0 && last_caught.si_int == 2 * (i % 100) + (i < 100);
    SHOW(in_order), TRY(sigtimedwait(&both, NULL, &(struct timespec){0}));
    TRY(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE | SS_ONSTACK}, NULL));
}
