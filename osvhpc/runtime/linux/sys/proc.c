/* Facts from /proc. */
#include <limits.h>
#include <stdio.h>

#include "guest.h"

static uint64_t number_after(const char *path, const char *label)
{
    struct buffer text = {0};
    uint64_t value = 0;
    const char *found = buffer_read_file(&text, path) ? strstr(text.data, label) : NULL;
    if (found)
        parse_number(found + strlen(label), &value);
    buffer_free(&text);
    return value;
}

pid_t process_status(pid_t process, const char *field)
{
    char path[32], label[32];
    snprintf(path, sizeof path, "/proc/%d/status", process);
    snprintf(label, sizeof label, "\n%s:\t", field);
    return number_after(path, label);
}

uint64_t oom_kill_count(void)
{
    return number_after("/proc/vmstat", "\noom_kill ");
}

bool path_of(int fd, char path[PATH_MAX])
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    ssize_t size = readlink(link, path, PATH_MAX - 1);
    path[GREATER(size, 0)] = '\0';
    return size > 0;
}
