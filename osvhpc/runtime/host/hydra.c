/* Preloaded into the daemon of MPICH's Hydra, which has no setting for a command to start ranks
 * through. It starts each with execvp, and this one puts the rank proxy in front. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_WORDS 8

static char *proxy[MOST_WORDS];
static size_t proxy_words;

/* OSVHPC_RANK_PROXY has a word on each line. Other launchers' daemons do not get it. */
__attribute__((constructor)) static void take_proxy(void)
{
    char *rest = strdup(getenv("OSVHPC_RANK_PROXY") ?: "");
    if (!rest)
        abort();
    while (rest && *rest && proxy_words < MOST_WORDS)
        proxy[proxy_words++] = strsep(&rest, "\n");
    unsetenv("OSVHPC_RANK_PROXY");
}

int execvp(const char *file, char *const argv[])
{
    if (!proxy_words || !getenv("MPI_LOCALNRANKS"))
        return execvpe(file, argv, environ);
    size_t count = 0;
    while (argv[count])
        count++;
    char *words[proxy_words + count + 1];
    memcpy(words, proxy, proxy_words * sizeof *words);
    memcpy(words + proxy_words, argv, (count + 1) * sizeof *words);
    return execve(words[0], words, environ);
}
