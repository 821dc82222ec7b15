/* Capstan's packages count on small programs that its osv.bootstrap had, and OSv's releases lack.
 * The runtime stands in for those that an image does not have. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "init/boot_script.h"

static int fail(int status, const char *program, const char *text)
{
    dprintf(2, "%s: %s\n", program, text);
    return status;
}

static int echo(char **words)
{
    struct buffer line = {0};
    for (char **word = words + 1; *word; word++)
        buffer_print(&line, "%s%s", *word, word[1] ? " " : "");
    buffer_print(&line, "\n");
    bool written = write(1, line.data, line.size) == (ssize_t)line.size;
    buffer_free(&line);
    return !written;
}

static int show_environment(char **words)
{
    (void)words;
    for (char **entry = environ; *entry; entry++)
        dprintf(1, "%s\n", *entry);
    return 0;
}

static int concatenate(char **words)
{
    char block[4096];
    for (char **path = words + 1; *path; path++) {
        int fd = open(*path, O_RDONLY);
        ssize_t count = fd;
        while (fd >= 0 && (count = read(fd, block, sizeof block)) > 0)
            if (write(1, block, count) != count)
                break;
        int error = errno;
        close(fd);
        if (count)
            return fail(1, *path, strerror(error));
    }
    return 0;
}

static int change_folder(char **words)
{
    return words[1] && chdir(words[1]) ? fail(1, words[1], strerror(errno)) : 0;
}

/* A negative time is for ever, which is how an image waits for REST requests. */
static int pause_for(char **words)
{
    const char *text = words[1] ?: "";
    bool for_ever = *text == '-';
    uint64_t seconds;
    const char *rest = parse_numbers(text + for_ever, &seconds, 1);
    if (!rest || *rest)
        return fail(1, *words, "give a whole number of seconds, or -1 to sleep for ever");
    while (for_ever || seconds--)
        sleep(1);
    return 0;
}

/* The composer has read a boot line's scripts. This is for cloud-init and REST, which come later. */
static int run_set(char **words)
{
    char *problem = words[1] && !words[2] ? boot_run_set(words[1]) : duplicate("give one file");
    int status = problem ? fail(1, *words, problem) : 0;
    free(problem);
    return status;
}

/* composer/image/boot_script.py lists the same names. */
builtin *builtin_named(const char *name)
{
    static const struct {
        const char *name;
        builtin *run;
    } all[] = {
        {"/bin/cat.so", concatenate},          {"/bin/cd.so", change_folder}, {"/bin/echo.so", echo},
        {"/bin/showenv.so", show_environment}, {"/bin/sleep.so", pause_for},  {"runscript", run_set},
    };
    for (size_t i = 0; i < COUNT(all); i++)
        if (!strcmp(name, all[i].name))
            return all[i].run;
    return NULL;
}
