/* Runs the cases of the groups that the arguments name. A group is named after its file. */
#include "case.h"

static struct {
    const char *file, *name;
    void (*run)(void);
} cases[1024];
static int case_count;

volatile sig_atomic_t signals_caught, catching_thread;
siginfo_t last_caught;

void add_case(const char *file, const char *name, void (*run)(void))
{
    cases[case_count].file = basename(file);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

long nanoseconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000 * MILLISECOND + now.tv_nsec;
}

sigset_t *only(int number)
{
    static sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    return &set;
}

int own_tid(void)
{
    return syscall(SYS_gettid);
}

static void count_signal(int number, siginfo_t *info, void *context)
{
    (void)number, (void)context;
    last_caught = *info;
    catching_thread = own_tid();
    signals_caught++;
}

void catch_signal(int number)
{
    sigaction(number, &(struct sigaction){.sa_sigaction = count_signal, .sa_flags = SA_SIGINFO}, NULL);
}

static void reset_signals(void)
{
    sigset_t none;
    for (int number = 1; number <= SIGRTMAX; number++)
        signal(number, SIG_IGN), signal(number, SIG_DFL); /* the first drops what is pending */
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signals_caught = 0;
}

int main(int argc, char **argv)
{
    for (int group = 1; group < argc; group++) {
        size_t size = strlen(argv[group]);
        printf("begin %s\n", argv[group]);
        for (int i = 0; i < case_count; i++) {
            if (strncmp(cases[i].file, argv[group], size) || strcmp(cases[i].file + size, ".c"))
                continue;
            reset_signals();
            printf("case %s\n", cases[i].name);
            fflush(stdout);
            cases[i].run();
        }
        printf("end %s\n", argv[group]);
    }
    return 0;
}
