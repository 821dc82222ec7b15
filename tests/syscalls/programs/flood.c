/* Works under a timer whose period is shorter than any machine's delivery of a signal. */
#include <fcntl.h>
#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

static volatile sig_atomic_t ticks;

static void tick(int number)
{
    ticks += number == SIGALRM;
}

int main(void)
{
    signal(SIGALRM, tick);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 1}, {0, 1}}, NULL);
    for (volatile long work = 0; work < 10000000 || ticks < 100;)
        work++;
    close(creat("worked", 0644));
    for (;;)
        continue;
}
