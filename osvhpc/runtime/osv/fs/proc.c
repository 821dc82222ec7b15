/* The host's /proc knows only the proxies, and OSv's only the whole guest. The files that describe the
 * guest or its processes are made here, as they are opened. */
#include "fs/proc.h"

#include <dirent.h>
#include <poll.h>
#include <stdio.h>
#include <sys/random.h>

#include "fs/local/local.h"
#include "ipc/ipc.h"
#include "mm/mm.h"
#include "sys/process.h"

bool proc_enter(struct task *task, const char *path, struct proc_place *place)
{
    const char *start = after(path, "/proc/"), *rest;
    uint64_t id = task->rank->pid;
    if (start && (rest = after(start, "thread-self")))
        id = task->tid;
    else if (!start || !(rest = after(start, "self") ?: parse_number(start, &id)))
        return false;
    if (id > INT_MAX || (*rest && *rest != '/') || !(place->rank = rank_of_thread(task, id)))
        return false;
    place->tid = (int)id == place->rank->pid && *start != 't' ? 0 : id;
    place->rest = parse_number(after(rest, "/task/"), &id) ?: rest;
    if (place->rest != rest)
        place->tid = id && id <= INT_MAX ? (int)id : -1;
    rank_visit(task->rank, place->rank);
    return true;
}

void proc_leave(struct task *task, struct proc_place *place)
{
    rank_visit(place->rank, task->rank);
    rank_put(place->rank);
}

static bool names_folder(const char *rest, const char *folder)
{
    return (rest = after(rest, folder)) && !rest[strspn(rest, "/")];
}

void proc_note_file(struct task *task, const char *path, struct file *file)
{
    struct proc_place place;
    if (names_folder(path, "/dev/fd"))
        file->lists_pid = task->rank->pid;
    if (!proc_enter(task, path, &place))
        return;
    file->lists_threads = names_folder(place.rest, "/task");
    if (file->lists_threads || names_folder(place.rest, "/fd"))
        file->lists_pid = place.rank->pid;
    if (!strcmp(place.rest, "/maps"))
        file->maps_pid = place.rank->pid;
    proc_leave(task, &place);
}

/* The lowest descriptor or thread id from FIRST on, or a negative number. */
static long next_name(struct task *task, const struct file *folder, long first)
{
    struct rank *rank = rank_find(folder->lists_pid);
    long found = -1;
    if (!rank)
        return found;
    rank_visit(task->rank, rank);
    for (struct task *each = rank->tasks; folder->lists_threads && each; each = each->next)
        found = each->tid >= first && (found < 0 || each->tid < found) ? each->tid : found;
    for (; !folder->lists_threads && found < 0 && first < rank->descriptor_count; first++)
        found = file_peek(rank, first) ? first : -1;
    rank_visit(rank, task->rank);
    rank_put(rank);
    return found;
}

long proc_list(struct task *task, struct file *folder, uint64_t to, size_t size)
{
    enum { DOTS = 2 }; /* "." and ".." come first */
    struct { uint64_t inode, next; uint16_t size; uint8_t type; char name[13]; } entry;
    size_t done = 0;
    for (off_t *at = &folder->image_offset;; *at = entry.next, done += sizeof entry) {
        long number = *at < DOTS ? *at - DOTS : next_name(task, folder, *at - DOTS);
        if (*at >= DOTS && number < 0)
            return done;
        if (size - done < sizeof entry)
            return done ? (long)done : -EINVAL;
        entry = (typeof(entry)){number + DOTS + 1, number + DOTS + 1, sizeof entry,
                                number < 0 || folder->lists_threads ? DT_DIR : DT_LNK, ""};
        snprintf(entry.name, sizeof entry.name, number >= 0 ? "%d" : *at ? ".." : ".", (int)number);
        if (copy_out(task, to + done, &entry, sizeof entry))
            return -EFAULT;
    }
}

static bool describe_ipc(const char *kind, struct buffer *out)
{
    void (*list)(struct buffer *) = !strcmp(kind, "sem") ? semaphores_list : !strcmp(kind, "msg") ? messages_list
                                    : !strcmp(kind, "shm") ? segments_list : NULL;
    pthread_mutex_lock(&ipc_lock);
    if (list)
        list(out);
    pthread_mutex_unlock(&ipc_lock);
    return list;
}

/* A guest with no host has none to show, and UCX prints an error without one. It is a random UUID. */
static bool describe_boot_id(struct buffer *out)
{
    static pthread_mutex_t id_lock = PTHREAD_MUTEX_INITIALIZER;
    static uint16_t id[8];
    static bool is_chosen;
    pthread_mutex_lock(&id_lock);
    is_chosen = is_chosen || getrandom(id, sizeof id, 0) == sizeof id;
    pthread_mutex_unlock(&id_lock);
    buffer_print(out, "%04x%04x-%04x-4%03x-%04x-%04x%04x%04x\n", id[0], id[1], id[2], id[3] & 0xfff,
                 0x8000 | (id[4] & 0x3fff), id[5], id[6], id[7]);
    return is_chosen;
}

bool proc_content(struct task *task, const char *path, struct buffer *out)
{
    struct view *view = task->rank->view;
    struct proc_place place;
    if (proc_enter(task, path, &place)) {
        bool found = proc_describe(&place, out);
        proc_leave(task, &place);
        return found;
    }
    if (after(path, "/proc/sysvipc/"))
        return describe_ipc(after(path, "/proc/sysvipc/"), out);
    if (!strcmp(path, "/proc/uptime")) { /* OSv does not count idle time */
        int64_t ticks = clock_now() / CLOCK_TICK;
        buffer_print(out, "%ld.%02ld 0.00\n", ticks / 100, ticks % 100);
        return true;
    }
    if (view && view->no_proxy && !strcmp(path, "/proc/sys/kernel/random/boot_id"))
        return describe_boot_id(out);
    if (strcmp(path, "/proc/meminfo")) /* OSv has no IPv6, so with the guest's interfaces that list is empty */
        return view && view->networked && !strcmp(path, "/proc/net/if_inet6");
    buffer_print(out, "MemTotal: %lu kB\nMemFree: %lu kB\nMemAvailable: %lu kB\n"
                      "Buffers: 0 kB\nCached: 0 kB\nSwapTotal: 0 kB\nSwapFree: 0 kB\n",
                 memory_total() / 1024, memory_free() / 1024, memory_free() / 1024);
    return true;
}

/* A thread's comm is the one such file that can be written. pthread_setname_np does so. */
static long read_name(struct task *task, struct file *file, struct buffer *to, size_t size)
{
    struct task *named = task_find(task->rank, (long)file->object);
    if (named && !file->image_offset++)
        buffer_print(to, "%s\n", named->name);
    to->size = LESSER(to->size, size);
    return named ? 0 : -ESRCH;
}

static long write_name(struct task *task, struct file *file, const char *text, size_t size)
{
    struct task *named = task_find(task->rank, (long)file->object);
    if (named)
        snprintf(named->name, sizeof named->name, "%.*s", (int)size, text);
    return named ? 0 : -ESRCH;
}

long proc_open_to_write(struct task *task, const char *path, int flags, struct file **file)
{
    static const struct file_operations operations = {.read = read_name, .write = write_name};
    struct proc_place place;
    if (!proc_enter(task, path, &place))
        return -EACCES;
    long tid = place.rank == task->rank && !strcmp(place.rest, "/comm") ? place.tid ?: task->rank->pid : 0;
    proc_leave(task, &place);
    *file = tid ? file_for_object(&operations, (void *)tid, flags) : NULL;
    return tid ? 0 : -EACCES;
}
