/* Signals do not act on the proxy. It passes them on to its rank.
 * Masks are set with the system call itself, since glibc hides signals 32 and 33 from its callers. */
#include <dirent.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>

#include "proxy.h"

#define BIT(number) (1UL << ((number) - 1))
/* Stops from the terminal must stop the proxy, like any job. */
#define PASSED_ON (~(BIT(SIGTTIN) | BIT(SIGTTOU)))
#define ENDING (BIT(SIGTERM) | BIT(SIGINT) | BIT(SIGHUP))
#define VERDICT_LOOKS 200
#define LOOK_MICROSECONDS 50000

int signal_descriptor = -1;
_Thread_local volatile sig_atomic_t was_interrupted;
static _Atomic uint64_t unreported; /* of the ending signals */
static atomic_bool had_sigterm;
static atomic_bool stray_interrupt; /* somebody else sent INTERRUPT, and a worker got it */

static void set_mask(uint64_t mask)
{
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof mask);
}

void signals_block(bool interruptible)
{
    set_mask(PASSED_ON & ~(interruptible ? BIT(INTERRUPT) : 0));
}

static void on_interrupt(int number, siginfo_t *info, void *context)
{
    (void)number, (void)context;
    was_interrupted = true;
    if (info->si_code == SI_TIMER || (info->si_code == SI_TKILL && info->si_pid == getpid()))
        return;
    int error = errno;
    stray_interrupt = true;
    serve_wake();
    errno = error;
}

void signals_start(void)
{
    uint64_t mask = PASSED_ON;
    struct sigaction action;
    signals_block(false);
    for (int number = 1; number <= SIGTERM; number++) /* one that is ignored, as under nohup, is no order to end */
        if (BIT(number) & ENDING && !sigaction(number, NULL, &action) && action.sa_handler != SIG_IGN)
            unreported |= BIT(number);
    sigaction(INTERRUPT, &(struct sigaction){.sa_sigaction = on_interrupt, .sa_flags = SA_SIGINFO}, NULL);
    close(signal_descriptor);
    signal_descriptor = descriptor_set_aside(syscall(SYS_signalfd4, -1, &mask, sizeof mask, SFD_NONBLOCK));
    if (signal_descriptor < 0)
        proxy_fail("raise `ulimit -n`", "the proxy cannot receive signals: %s", strerror(errno));
}

/* Slurm starts a preempted job's grace time with a SIGTERM, which the rank must outlive to be saved.
 * job/state/preemption.py describes the folder that tells it from others. */
static bool is_preemption_notice(const struct signalfd_siginfo *info)
{
    const char *folder = info->ssi_signo == SIGTERM ? option("preemption", 0) : NULL;
    bool is_preempted = false, is_ending = false;
    for (int looks = info->ssi_uid ? 1 : VERDICT_LOOKS; folder; usleep(LOOK_MICROSECONDS)) {
        DIR *listing = opendir(folder); /* a listing makes NFS look anew */
        if (!listing)
            break;
        for (struct dirent *entry; (entry = readdir(listing));) {
            is_preempted |= !strcmp(entry->d_name, "preempted");
            is_ending |= !strcmp(entry->d_name, "ending");
        }
        closedir(listing);
        if (is_preempted || is_ending || !--looks)
            break;
    }
    return is_preempted && !is_ending;
}

void signals_forward(void)
{
    struct signalfd_siginfo info = {.ssi_signo = INTERRUPT};
    if (atomic_exchange(&stray_interrupt, false))
        send_signal(&info);
    while (read(signal_descriptor, &info, sizeof info) == sizeof info) {
        /* When a write finds a broken pipe, the guest raises SIGPIPE itself. */
        if (info.ssi_signo == SIGPIPE && info.ssi_pid == (uint32_t)getpid())
            continue;
        if (info.ssi_signo == INTERRUPT && info.ssi_code == SI_TIMER) /* attempt.c's */
            continue;
        /* The agent ends the rank if its guest cannot deliver the signal. */
        if (atomic_fetch_and(&unreported, ~BIT(info.ssi_signo)) & BIT(info.ssi_signo)) {
            had_sigterm = had_sigterm || info.ssi_signo == SIGTERM;
            agent_report_signal(info.ssi_signo);
        }
        if (!is_preemption_notice(&info))
            send_signal(&info);
    }
}

bool signals_had_sigterm(void)
{
    sigset_t pending;
    return had_sigterm || (!sigpending(&pending) && sigismember(&pending, SIGTERM));
}

/* Once the rank is over, the proxy can be told to stop waiting. */
void signals_stop_forwarding(void)
{
    set_mask(PASSED_ON & ~ENDING);
}

void die_by_signal(int number)
{
    uint64_t default_action[4] = {0};
    bool stops = number >= SIGSTOP && number <= SIGTTOU;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* it would be the proxy's core, not the rank's */
    prctl(PR_SET_DUMPABLE, 0);
    if (number < NSIG && !stops) {
        syscall(SYS_rt_sigaction, number, default_action, NULL, sizeof(uint64_t));
        set_mask(PASSED_ON & ~BIT(number));
        kill(getpid(), number);
    }
    _exit(128 + number);
}
