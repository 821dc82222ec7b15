/* A path means to a rank what it means on the host, except for those that describe the rank
 * itself or the guest's hardware. */
#include <stdio.h>

#include "fs/local/local.h"
#include "fs/proc.h"

const char *path_under_proc(struct rank *rank, const char *path)
{
    const char *rest = after(path, "/proc/"), *end;
    uint64_t pid;
    if (!rest)
        return NULL;
    if ((end = parse_number(rest, &pid)) && pid == (uint64_t)rank->pid)
        return after(end, "/");
    return after(rest, "self/") ?: after(rest, "thread-self/");
}

/* Returns what follows the descriptor's name in PATH, or NULL if it names none. */
static const char *named_descriptor(const char *path, const char *own, uint64_t *fd)
{
    static const char *const streams[] = {"/dev/stdin", "/dev/stdout", "/dev/stderr"};
    for (*fd = 0; *fd < COUNT(streams); ++*fd)
        if (!strcmp(path, streams[*fd]))
            return "";
    return parse_number(own ? after(own, "fd/") : after(path, "/dev/fd/"), fd);
}

/* The proxy's folder stands for its process's and for each thread's. A descriptor has another number there. */
static long name_proxys_file(struct task *task, const char *path, struct buffer *changed)
{
    struct proc_place place;
    uint64_t fd;
    if (!proc_enter(task, path, &place))
        return 0;
    const char *folder = after(place.rest, "/fdinfo/") ? "/fdinfo/" : "/fd/";
    const char *rest = parse_number(after(place.rest, folder), &fd);
    struct file *file = rest && !place.rank->ending && fd <= INT_MAX ? file_peek(place.rank, fd) : NULL;
    long error = (rest && !file) || (place.tid && !task_find(place.rank, place.tid)) ? -ENOENT : 0;
    bool is_hosts = !file || (file->kind == FILE_HOST && file->host >= 0 && !is_local(file->host));
    if (!strcmp(place.rest, "/exe") && place.rank->program)
        buffer_print(changed, "%s", place.rank->program);
    else if (place.rank == task->rank && (place.tid || *place.rest))
        buffer_print(changed, "/proc/self%s", rest ? "" : place.rest);
    else if (place.rank != task->rank)
        buffer_print(changed, "/proc/%d%s", place.rank->host_pid, rest ? "" : place.rest);
    if (file)
        buffer_print(changed, "%s%d%s", folder, file->host, rest);
    proc_leave(task, &place);
    return error ?: is_hosts ? 0 : strcmp(folder, "/fd/") ? -ENOENT : rank_refuse(task->rank, "open on another process's descriptor that is not the host's");
}

/* What follows PATTERN in PATH, or NULL. It is a file or folder, or with a last * the start of a name. */
static const char *after_redirected(const char *path, const char *pattern)
{
    size_t size = strlen(pattern);
    if (size && pattern[size - 1] == '*')
        return strncmp(path, pattern, size - 1) ? NULL : path + size - 1;
    const char *rest = after(path, pattern);
    return rest && (!*rest || *rest == '/') ? rest : NULL;
}

long path_for_host(struct task *task, char path[PATH_MAX])
{
    struct rank *rank = task->rank;
    const char *own = path_under_proc(rank, path), *rest;
    struct buffer changed = {0};
    uint64_t fd;
    long error = 0;
    if ((rest = named_descriptor(path, own, &fd))) {
        struct file *file = fd <= INT_MAX ? file_peek(rank, fd) : NULL;
        if (!file || file->kind != FILE_HOST || file_reach_host(task, file))
            return -ENOENT;
        struct local_file *local = local_find(file->host);
        if (local && local->path)
            buffer_print(&changed, "%s%s", local->path, rest);
        else
            buffer_print(&changed, "/proc/self/fd/%d%s", file->host, rest);
    } else {
        error = name_proxys_file(task, path, &changed);
    }
    for (char **pair = rank->redirects; !changed.size && pair[0] && pair[1]; pair += 2)
        if ((rest = after_redirected(path, pair[0])))
            buffer_print(&changed, "%s%s", pair[1], rest);
    error = error ?: changed.size < PATH_MAX ? 0 : -ENAMETOOLONG;
    if (changed.size && !error)
        strcpy(path, changed.data);
    buffer_free(&changed);
    return error;
}
