/* Arguments, environment, streams, libc's hidden state and the ways to end. */
#include "check.h"

#include <getopt.h>
#include <math.h>
#include <pwd.h>
#include <sys/resource.h>
#include <time.h>

static void goodbye(void)
{
    printf("exit handler, with no newline");
}

__attribute__((destructor)) static void destructor(void)
{
    fputs("destructor\n", stderr);
}

static int recurse(int depth)
{
    volatile char room[4096] = {depth};
    return depth < 0 ? 0 : recurse(depth + 1) + room[0];
}

int main(int argc, char **argv)
{
    CASE("arguments") {
        for (int i = 0; i < argc; i++)
            printf("[%s]\n", argv[i]);
    }
    CASE("getopt") {
        for (int option; (option = getopt(argc, argv, "a:b")) >= 0;)
            printf("%c %s\n", option, optarg ?: "-");
    }
    CASE("environment") {
        for (char **entry = environ; *entry; entry++)
            printf("[%s]\n", *entry);
    }
    CASE("identity") {
        char folder[4096];
        struct rlimit stack;
        getrlimit(RLIMIT_STACK, &stack);
        puts(getcwd(folder, sizeof folder));
        puts(getpwuid(getuid()) ? getpwuid(getuid())->pw_name : "nameless");
        SHOW(getuid()), SHOW(getegid()), SHOW(umask(0)), SHOW(stack.rlim_cur), SHOW(getpid() > 1);
        SHOW(labs(time(NULL) - atol(argv[2])) < 900);
    }
    CASE("copy") {
        for (int byte; (byte = getchar()) >= 0;)
            putchar(byte);
    }
    CASE("rewind") {
        SHOW(getchar()), TRY(fseek(stdin, 0, SEEK_SET)), SHOW(getchar());
    }
    CASE("interleave") {
        for (int i = 0; i < 50; i++)
            dprintf(1 + i % 2, "line %d\n", i);
    }
    CASE("terminal") {
        SHOW(isatty(0)), SHOW(isatty(1)), SHOW(isatty(2));
    }
    CASE("descriptor") {
        TRY(dprintf(atoi(argv[2]), "through an inherited descriptor\n"));
        TRY(dprintf(open("/dev/stdout", O_WRONLY | O_APPEND), "through /dev/stdout\n"));
    }
    CASE("random") {
        srand(7), srand48(7);
        for (int i = 0; i < 5; i++, usleep(20000))
            printf("%d %a\n", rand(), drand48());
    }
    CASE("maths") {
        double sum = 0;
        for (int i = 1; i <= 100000; i++)
            sum += sin(i) * log(i) + pow(i, 0.3) + exp(-1.0 / i);
        printf("%a\n", sum);
    }
    CASE("exit") {
        atexit(goodbye);
        fputs("never closed", fopen("buffered", "w"));
        exit(atoi(argv[2]));
    }
    CASE("_exit") {
        printf("lost");
        _exit(3);
    }
    CASE("segv") {
        dprintf(creat("last-words", 0644), "written before the crash\n");
        *(volatile int *)8 = 1;
    }
    CASE("abort") abort();
    CASE("divide") return 100 / (argc - 2);
    CASE("illegal") __builtin_trap();
    CASE("overflow") return recurse(0);
    return 0;
}
