/* Reports each signal that it gets. Once the file "unblock" exists, the next one ends it.
 * It makes the system calls itself, since glibc hides signals 32 and 33. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static const unsigned long all = ~0UL, none = 0, default_action[4];
static int ends[2];

/* On OSv, this keeps a thread of the rank proxy waiting too. */
static void *wait_for_input(void *byte)
{
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, sizeof all);
    close(creat("ready", 0644));
    return read(ends[0], byte, 1) ? byte : NULL;
}

int main(void)
{
    pthread_t thread;
    char name[32], byte;
    if (pipe(ends) || pthread_create(&thread, NULL, wait_for_input, &byte))
        return 1;
    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, sizeof all);
    close(creat("listening", 0644));
    for (;;) {
        int number = syscall(SYS_rt_sigtimedwait, &all, NULL, NULL, sizeof all);
        if (!access("unblock", F_OK)) {
            syscall(SYS_rt_sigaction, number, default_action, NULL, sizeof all);
            syscall(SYS_rt_sigprocmask, SIG_SETMASK, &none, NULL, sizeof none);
            return kill(getpid(), number);
        }
        dprintf(1, "%d\n", number);
        snprintf(name, sizeof name, "got-%d", number);
        close(creat(name, 0644));
    }
}
