/* A path means to a rank what it means on the host, except for those that describe the rank
 * itself or the guest's hardware. */
#include <stdio.h>

#include "fs/local/local.h"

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

/* Another rank's descriptor has another number in that rank's proxy. */
static long name_peers_descriptor(struct task *task, const char *path, struct buffer *changed)
{
    uint64_t pid, fd;
    const char *rest = parse_number(after(path, "/proc/"), &pid);
    rest = rest ? parse_number(after(rest, "/fd/"), &fd) : NULL;
    struct rank *peer = rest && pid <= INT_MAX ? rank_find(pid) : NULL;
    if (!peer)
        return 0;
    pthread_mutex_unlock(&task->rank->lock);
    pthread_mutex_lock(&peer->lock);
    struct file *file = !peer->ending && fd <= INT_MAX ? file_peek(peer, fd) : NULL;
    bool is_open = file;
    int host = file && file->kind == FILE_HOST ? file->host : -1;
    pthread_mutex_unlock(&peer->lock);
    pthread_mutex_lock(&task->rank->lock);
    int host_pid = peer->host_pid;
    rank_put(peer);
    if (!is_open)
        return -ENOENT;
    if (host < 0 || is_local(host))
        return rank_refuse(task->rank, "open on another rank's descriptor that is not the host's");
    buffer_print(changed, "/proc/%d/fd/%d%s", host_pid, host, rest);
    return 0;
}

long path_for_host(struct task *task, char path[PATH_MAX])
{
    struct rank *rank = task->rank;
    const char *own = path_under_proc(rank, path), *rest;
    struct buffer changed = {0};
    uint64_t fd;
    if ((rest = named_descriptor(path, own, &fd))) {
        struct file *file = fd <= INT_MAX ? file_peek(rank, fd) : NULL;
        if (!file || file->kind != FILE_HOST || file_reach_host(task, file))
            return -ENOENT;
        struct local_file *local = local_find(file->host);
        if (local && local->path)
            buffer_print(&changed, "%s%s", local->path, rest);
        else
            buffer_print(&changed, "/proc/self/fd/%d%s", file->host, rest);
    } else if (own && !strcmp(own, "exe")) {
        buffer_print(&changed, "%s", rank->program);
    } else if (!own) {
        long error = name_peers_descriptor(task, path, &changed);
        if (error)
            return error;
    }
    for (char **pair = rank->redirects; !changed.size && pair[0] && pair[1]; pair += 2)
        if ((rest = after(path, pair[0])) && (!*rest || *rest == '/'))
            buffer_print(&changed, "%s%s", pair[1], rest);
    long error = changed.size < PATH_MAX ? 0 : -ENAMETOOLONG;
    if (changed.size && !error)
        strcpy(path, changed.data);
    buffer_free(&changed);
    return error;
}
