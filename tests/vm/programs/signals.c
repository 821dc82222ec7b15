/* Handlers, masks, timers and faults. */
#include "check.h"

#include <pthread.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/time.h>

static volatile sig_atomic_t caught;
static sigjmp_buf escape;
static char *page;

static void note(int number)
{
    caught = number;
}

static void on_fault(int number, siginfo_t *info, void *context)
{
    (void)context;
    SHOW(number), SHOW(info->si_code), SHOW((char *)info->si_addr - page);
    siglongjmp(escape, 1);
}

static void *spin(void *unused)
{
    while (!caught)
        continue;
    return unused;
}

int main(int argc, char **argv)
{
    sigset_t set;
    int ends[2];
    (void)argc;
    sigemptyset(&set), sigaddset(&set, SIGUSR1);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = note}, NULL);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = note}, NULL);
    CASE("mask") {
        sigprocmask(SIG_BLOCK, &set, NULL), raise(SIGUSR1), SHOW(caught);
        sigprocmask(SIG_UNBLOCK, &set, NULL), SHOW(caught);
        sigprocmask(SIG_BLOCK, &set, NULL), kill(getpid(), SIGUSR1), SHOW(sigwaitinfo(&set, NULL));
    }
    CASE("interrupt") {
        TRY(pipe(ends));
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 100000}, {0, 100000}}, NULL);
        TRY(read(ends[0], ends, 1)), SHOW(caught), TRY(usleep(900000)), TRY(pause());
        signal(SIGALRM, SIG_IGN);
    }
    CASE("busy-thread") {
        pthread_t thread;
        pthread_create(&thread, NULL, spin, NULL), usleep(50000);
        pthread_kill(thread, SIGUSR1), pthread_join(thread, NULL), SHOW(caught);
    }
    CASE("fault") {
        page = mmap(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        sigaltstack(&(stack_t){.ss_sp = malloc(1 << 16), .ss_size = 1 << 16}, NULL);
        sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK}, NULL);
        if (!sigsetjmp(escape, 1))
            page[100] = 1;
        TRY(mprotect(page, 4096, PROT_WRITE)), SHOW(page[100] = 1);
    }
    CASE("broken-pipe") {
        TRY(pipe(ends)), close(ends[0]), signal(SIGPIPE, SIG_IGN), TRY(write(ends[1], "x", 1));
        fflush(stdout), signal(SIGPIPE, SIG_DFL), TRY(write(ends[1], "x", 1));
    }
    CASE("await") { /* the test sends a signal once this has made its file */
        close(creat("ready", 0644));
        while (!caught)
            usleep(10000);
        SHOW(caught);
    }
    return 0;
}
