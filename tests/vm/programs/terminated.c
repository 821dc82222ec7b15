/* Waits for SIGTERM, and then takes its time to write a result, as a checkpointing code does. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t terminated;

static void on_term(int number)
{
    terminated = number;
}

static FILE *create(const char *stem, const char *rank)
{
    char name[64];
    snprintf(name, sizeof name, "%s-%s", stem, rank);
    return fopen(name, "w");
}

int main(int argc, char **argv)
{
    const char *rank = getenv("OMPI_COMM_WORLD_RANK");
    rank = rank ? rank : "0";
    int crashes = argc > 1 && !strcmp(argv[1], "crash");
    if (crashes && !strcmp(rank, "1"))
        raise(SIGSEGV);
    if (!crashes)
        signal(SIGTERM, on_term);
    FILE *result = create("result", rank);
    fclose(create("ready", rank));
    while (!terminated)
        usleep(10000);
    for (int line = 0; line < 5000; line++) {
        if (line % 1000 == 0)
            usleep(100000);
        fprintf(result, "rank %s, line %d, signal %d\n", rank, line, terminated);
    }
    return fclose(result) != 0;
}
