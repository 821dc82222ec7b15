/* What a rank and its descendants have used, from /proc and from their TCP sockets. */
#include <dirent.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "guest.h"

#define MOST_DEPTH 32

/* What is needed of struct tcp_info, as every kernel with pidfd_getfd has it. */
struct tcp_counts {
    char before[128];
    uint64_t received;
    char between[64];
    uint64_t sent, resent;
};

/* The kernel forgets a socket's byte counts when it is closed, so the last reading is kept here. */
struct tcp_socket {
    struct tcp_socket *next;
    uint64_t inode, received, sent;
    bool seen;
};

static bool read_proc(char *text, size_t size, pid_t process, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t got = read(fd, text, size - 1);
    close(fd);
    text[GREATER(got, 0)] = 0;
    return got > 0;
}

static void add_transfers(struct rank_usage *usage, pid_t process)
{
    char text[512];
    uint64_t in, out;
    const char *rest = read_proc(text, sizeof text, process, "io") ? after(text, "rchar: ") : NULL;
    if (rest && (rest = parse_number(rest, &in)) && (rest = after(rest, "\nwchar: ")) &&
        parse_number(rest, &out))
        usage->read_bytes += in, usage->written_bytes += out;
}

static void add_time_and_memory(struct rank_usage *usage, pid_t process)
{
    char text[1024];
    uint64_t ticks[4], pages; /* its own two, and those of the children that it has waited for */
    const char *rest = read_proc(text, sizeof text, process, "stat") ? strrchr(text, ')') : NULL;
    if (!rest || sscanf(rest, ") %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %lu %lu %lu %lu"
                              " %*s %*s %*s %*s %*s %*s %lu",
                        ticks, ticks + 1, ticks + 2, ticks + 3, &pages) != 5)
        return;
    for (size_t i = 0; i < COUNT(ticks); i++)
        usage->cpu_nanoseconds += ticks[i] * (1000000000 / sysconf(_SC_CLK_TCK));
    usage->memory_bytes += pages * sysconf(_SC_PAGESIZE);
}

static void note_socket(struct meter *meter, int fd, uint64_t inode)
{
    struct tcp_counts info = {0};
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}))
        return;
    struct tcp_socket *known = meter->sockets;
    while (known && known->inode != inode)
        known = known->next;
    if (!known) {
        *(known = allocate(sizeof *known)) = (struct tcp_socket){.next = meter->sockets};
        meter->sockets = known;
    }
    uint64_t received = GREATER(info.received, known->received);
    uint64_t sent = GREATER(info.sent - info.resent, known->sent);
    meter->usage.received_bytes += received - known->received;
    meter->usage.sent_bytes += sent - known->sent;
    *known = (struct tcp_socket){known->next, inode, received, sent, true};
}

static DIR *list_proc(pid_t process, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", process, name);
    return opendir(path);
}

/* Sockets are told from files by their links in /proc, since a stat of a file would call the host. */
static void note_sockets(struct meter *meter, pid_t process)
{
    int handle = syscall(SYS_pidfd_open, process, 0), fd;
    if (handle < 0)
        return;
    DIR *folder = list_proc(process, "fd");
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        char target[64] = "";
        struct stat status;
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) < 0 ||
            !after(target, "socket:") ||
            (fd = syscall(SYS_pidfd_getfd, handle, atoi(entry->d_name), 0)) < 0)
            continue;
        if (!fstat(fd, &status))
            note_socket(meter, fd, status.st_ino);
        close(fd);
    }
    if (folder)
        closedir(folder);
    close(handle);
}

/* A parent comes before its children, so one that is reaped meanwhile is not counted twice. */
static void add_process_tree(struct meter *meter, struct rank_usage *usage, pid_t process, int depth)
{
    char name[48], children[4096];
    uint64_t child;
    add_time_and_memory(usage, process);
    add_transfers(usage, process);
    if (meter->usage.sent_bytes != NOT_COUNTED)
        note_sockets(meter, process);
    snprintf(name, sizeof name, "task/%d/children", process);
    if (depth < MOST_DEPTH && read_proc(children, sizeof children, process, name))
        for (const char *rest = children; (rest = parse_number(rest, &child)) && *rest; rest++)
            add_process_tree(meter, usage, child, depth + 1);
}

static void forget_closed(struct meter *meter)
{
    for (struct tcp_socket **slot = &meter->sockets, *each; (each = *slot);) {
        if (each->seen)
            each->seen = false, slot = &each->next;
        else
            *slot = each->next, free(each);
    }
}

/* An orphaned process leaves the rank's tree and so drops out of the sum, but a total must not fall. */
static void advance(struct meter *meter, const struct rank_usage *now)
{
    struct rank_usage *usage = &meter->usage;
    usage->cpu_nanoseconds = GREATER(usage->cpu_nanoseconds, now->cpu_nanoseconds);
    usage->read_bytes = GREATER(usage->read_bytes, now->read_bytes);
    usage->written_bytes = GREATER(usage->written_bytes, now->written_bytes);
    usage->memory_bytes = now->memory_bytes;
}

/* Before Linux 5.6, one process cannot look at another's sockets. */
void meter_init(struct meter *meter)
{
    *meter = (struct meter){.lock = PTHREAD_MUTEX_INITIALIZER};
    if (syscall(SYS_pidfd_getfd, -1, 0, 0) < 0 && errno == ENOSYS)
        meter->usage.received_bytes = meter->usage.sent_bytes = NOT_COUNTED;
}

struct rank_usage meter_read(struct meter *meter, pid_t process)
{
    struct rank_usage now = {0};
    pthread_mutex_lock(&meter->lock);
    if (process > 0 && !meter->ended) {
        add_process_tree(meter, &now, process, 0);
        forget_closed(meter);
        advance(meter, &now);
    }
    now = meter->usage;
    pthread_mutex_unlock(&meter->lock);
    return now;
}

int meter_wait(struct meter *meter, pid_t process)
{
    struct rank_usage now = {0};
    struct rusage used;
    siginfo_t info;
    int status;
    /* An emulator translates code when it first runs. This read has that done while the rank is still
     * loading, so that the real read below does not delay the rank's exit. */
    add_transfers(&(struct rank_usage){0}, process);
    MUST(waitid(P_PID, process, &info, WEXITED | WSTOPPED | WNOWAIT));
    if (info.si_code == CLD_STOPPED) {
        info.si_pid = 0;
        waitid(P_PID, process, &info, WSTOPPED | WNOHANG); /* it may have gone on since */
        return info.si_pid ? W_STOPCODE(info.si_status) : meter_wait(meter, process);
    }
    pthread_mutex_lock(&meter->lock);
    add_transfers(&now, process); /* its folder in /proc goes when it is reaped */
    MUST(wait4(process, &status, 0, &used));
    now.cpu_nanoseconds = (used.ru_utime.tv_sec + used.ru_stime.tv_sec) * 1000000000 +
                          (used.ru_utime.tv_usec + used.ru_stime.tv_usec) * 1000;
    now.memory_bytes = used.ru_maxrss * 1024;
    advance(meter, &now);
    meter->ended = true;
    forget_closed(meter); /* no socket has been seen since the last call, so this frees all */
    pthread_mutex_unlock(&meter->lock);
    return status;
}
