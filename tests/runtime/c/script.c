/* Reads steps from standard input, and prints a line for each. scripts.py describes them. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ucontext.h>

#include "machine.h"
#include "runtime.h"

#define MOST_WORDS 128
#define OWN_DESCRIPTORS 900 /* above those that scripts use */

struct argument {
    uint64_t words[MOST_WORDS];
    bool hidden[MOST_WORDS];
    int count;
};

static uint64_t mark;
static char for_handler[4096];
int scratch;
static int own_status, interruption;
static atomic_bool calling;

__asm__(".pushsection .text\n.globl return_from_signal\nreturn_from_signal: mov $15, %eax; syscall\n.popsection");

static uint64_t read_word(const char *text)
{
    const struct { const char *name; uint64_t value; } symbols[] = {
        {"handler", (uint64_t)on_signal}, {"restorer", (uint64_t)return_from_signal},
        {"pid", getpid()}, {"mark", mark}, {"", 0},
    };
    size_t i = 0;
    while (!after(text, symbols[i].name))
        i++;
    return symbols[i].value + strtoull(after(text, symbols[i].name), NULL, 10);
}

static uint64_t read_argument(char *text, struct argument *argument)
{
    if (*text != '[')
        return read_word(text);
    text++;
    for (char *word; (word = strsep(&text, ",")); argument->count++) {
        argument->hidden[argument->count] = !(*word == '-' || (*word >= '0' && *word <= '9'));
        argument->words[argument->count] = read_word(word);
    }
    return (uint64_t)argument->words;
}

static void show_page(uint64_t address)
{
    uint64_t value;
    int protection = machine_probe(address, &value);
    protection ? printf(" %c%lu", protection & PROT_WRITE ? 'w' : 'r', value) : printf(" -");
}

static void *interrupt_once_asleep(void *unused)
{
    char status[256] = "";
    while (!calling || pread(own_status, status, sizeof status - 1, 0) <= 0 || !strstr(status, ") S "))
        usleep(1000);
    machine_signal(interruption);
    return unused;
}

static long call_interrupted(long number, const uint64_t *arg)
{
    pthread_t thread;
    pthread_attr_t attributes;
    sigset_t all, old;
    sigfillset(&all);
    pthread_attr_init(&attributes);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    CHECK(!pthread_create(&thread, &attributes, interrupt_once_asleep, NULL));
    pthread_sigmask(SIG_SETMASK, &old, NULL);
    calling = true;
    long result = machine_call(number, arg);
    pthread_join(thread, NULL);
    calling = false;
    return result;
}

static void step(char *line)
{
    struct argument arguments[6] = {0};
    uint64_t arg[6] = {0};
    bool relative = strstr(line, "mark"), interrupted = false;
    const char *verb = strsep(&line, " ");
    if (!strcmp(verb, "in-handler")) {
        strcpy(for_handler, line);
        return;
    }
    if ((interrupted = !strcmp(verb, "interrupted")))
        interruption = read_word(strsep(&line, " "));
    bool marks = !strcmp(verb, "mark");
    if (marks || interrupted)
        verb = strsep(&line, " ");
    for (int i = 0; line; i++)
        arg[i] = read_argument(strsep(&line, " "), &arguments[i]);

    if (!strcmp(verb, "store")) {
        machine_store(arg[0], arg[1]);
    } else if (!strcmp(verb, "thread")) {
        machine_switch(arg[0]);
    } else if (!strcmp(verb, "pages")) {
        for (uint64_t page = 0; page < arg[1]; page++)
            show_page(arg[0] + page * PAGE);
    } else {
        long result = (interrupted ? call_interrupted : machine_call)(read_word(verb), arg);
        mark = marks && result > 0 ? (uint64_t)result : mark;
        relative && result > 0 ? printf(" mark%+ld", result - mark) : printf(" %ld", result);
    }
    for (int i = 0; i < 6; i++)
        for (int at = 0; at < arguments[i].count; at++)
            printf("%s%lu%s", at ? "," : " [", arguments[i].hidden[at] ? 0 : arguments[i].words[at],
                   at + 1 == arguments[i].count ? "]" : "");
}

/* Shows what a handler can see: why it runs, its mask, the mask to go back to, and its stack. */
void on_signal(int number, siginfo_t *info, void *context)
{
    const ucontext_t *saved = context;
    uint64_t mask, detail = info->si_code == SI_QUEUE ? (uint64_t)info->si_ptr
                            : info->si_code > 0       ? (uint64_t)info->si_addr : 0;
    stack_t stack;
    char line[sizeof for_handler];
    machine_call(SYS_rt_sigprocmask, (uint64_t[6]){SIG_BLOCK, 0, (uint64_t)&mask, sizeof mask});
    machine_call(SYS_sigaltstack, (uint64_t[6]){0, (uint64_t)&stack});
    CHECK(info->si_signo == number);
    printf(" {signal %d code %d detail %lu mask %lx then %lx stack %x", number, info->si_code, detail, mask,
           *(const uint64_t *)&saved->uc_sigmask, stack.ss_flags);
    if (*strcpy(line, for_handler)) {
        *for_handler = 0;
        step(line);
    }
    printf("}");
}

static int keep_aside(int fd)
{
    int high = fcntl(fd, F_DUPFD, OWN_DESCRIPTORS);
    CHECK(high >= 0 && !close(fd));
    return high;
}

int main(void)
{
    static char input[BUFSIZ], line[sizeof for_handler];
    sigset_t none = {0};
    setvbuf(stdin, input, _IOFBF, sizeof input);
    setvbuf(stdout, NULL, _IONBF, 0);
    sigprocmask(SIG_SETMASK, &none, NULL);
    scratch = keep_aside(memfd_create("scratch", 0));
    own_status = keep_aside(open("/proc/self/stat", O_RDONLY));
    machine_start();
    while (fgets(line, sizeof line, stdin)) {
        line[strcspn(line, "\n")] = 0;
        step(line);
        printf("\n");
    }
    machine_end();
    return 0;
}
