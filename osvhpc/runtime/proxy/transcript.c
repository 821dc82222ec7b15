/* Notes what a save must know, and could not learn from the proxy's descriptors: all that the rank
 * and its launcher have said to each other, how much input it has read, which lines of output it has
 * begun, which files it has read, and which sockets are pairs. The notes are in memory that a
 * rank's proxies share with the agent. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "saving.h"

#define SEEN 16384

atomic_int launcher_socket = -1;
static struct transcript_head *head;
static uint32_t seen[SEEN]; /* hashes of the paths that were noted lately */
static atomic_bool has_stream[3] = {true, true, true}; /* the number is still that of the inherited one */

void transcript_start(int memory)
{
    void *mapped = mmap(NULL, TRANSCRIPT_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, memory, 0);
    head = mapped == MAP_FAILED ? NULL : mapped;
    close(memory);
    if (head) {
        launcher_socket = head->pmi_socket - 1;
        head->is_kept = true;
    }
}

static void add(uint32_t kind, const void *data, size_t size)
{
    struct transcript_note note = {kind, size};
    uint64_t at = sizeof *head + __atomic_fetch_add(&head->used, sizeof note + size, __ATOMIC_RELAXED);
    if (at + sizeof note + size <= TRANSCRIPT_SIZE)
        memcpy(mempcpy((char *)head + at, &note, sizeof note), data, size);
}

static void add_message(uint32_t kind, const struct msghdr *message, size_t size)
{
    for (const struct iovec *part = message->msg_iov; size; size -= LESSER(size, part->iov_len), part++)
        add(kind, part->iov_base, LESSER(size, part->iov_len));
}

static void note_file(int fd, const char *given)
{
    char name[32], path[PATH_MAX];
    if (*given != '/' || !strncmp(given, "/proc/", 6)) {
        sprintf(name, "/proc/self/fd/%d", fd);
        ssize_t size = readlink(name, path, sizeof path - 1);
        path[GREATER(size, 0)] = 0;
        given = path;
    }
    uint32_t hash = 2166136261;
    for (const char *each = given; *each; each++)
        hash = (hash ^ *each) * 16777619;
    if (seen[hash % SEEN] != hash && head->used < TRANSCRIPT_SIZE / 2)
        add(NOTE_FILE, given, strlen(given));
    seen[hash % SEEN] = hash;
}

static void note_connection(int fd, const struct sockaddr_in *address, size_t size)
{
    if (size < sizeof *address || address->sin_family != AF_INET || ntohs(address->sin_port) != head->pmix_port)
        return;
    if (head->launcher_is_gone)
        proxy_fail("save a job only once it has called MPI_Init",
                   "this rank was saved before it had met its launcher, and cannot meet a new one");
    /* In MPI_Finalize, PMIx writes several times before it reads. Nagle's algorithm would hold all but
     * the first back for 40 ms. */
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    launcher_socket = fd;
    head->has_connected = true;
    add(NOTE_CONNECTED, "", 0);
}

static void note_pair(const int *ends)
{
    struct stat one, other;
    if (head->used < TRANSCRIPT_SIZE / 2 && !fstat(ends[0], &one) && !fstat(ends[1], &other))
        add(NOTE_PAIR, (uint64_t[]){one.st_ino, other.st_ino}, 2 * sizeof(uint64_t));
}

/* Slurm and Open MPI 5 hold a line back until it is finished, so a save finds it in no file. */
static void note_output(int fd, const char *data, size_t size)
{
    if ((fd != STDOUT_FILENO && fd != STDERR_FILENO) || !has_stream[fd])
        return;
    const char *end = data + size, *newline = memrchr(data, '\n', size);
    size_t added = newline ? (size_t)(end - newline - 1) : size;
    size_t held = (head->line_size[fd - 1] = (newline ? 0 : head->line_size[fd - 1]) + added) % LONGEST_LINE;
    added = LESSER(added, held);
    memcpy(head->line[fd - 1] + held - added, end - added, added);
}

static void note_outputs(int fd, const struct iovec *part, size_t size)
{
    for (; size; size -= LESSER(size, part->iov_len), part++)
        note_output(fd, part->iov_base, LESSER(size, part->iov_len));
}

static void note_transfer(long number, const uint64_t arg[6], size_t size)
{
    bool is_message = number == SYS_sendmsg || number == SYS_recvmsg;
    bool sends = number == SYS_write || number == SYS_sendto || number == SYS_sendmsg;
    if (!sends && number != SYS_read && arg[is_message ? 2 : 3] & MSG_PEEK)
        return;
    if ((int)arg[0] == launcher_socket && is_message)
        add_message(sends ? NOTE_SENT : NOTE_RECEIVED, (void *)arg[1], size);
    else if ((int)arg[0] == launcher_socket)
        add(sends ? NOTE_SENT : NOTE_RECEIVED, (void *)arg[1], size);
    else if (number == SYS_write)
        note_output(arg[0], (char *)arg[1], size);
    else if (!(int)arg[0] && has_stream[STDIN_FILENO] && !sends)
        __atomic_fetch_add(&head->input_bytes, size, __ATOMIC_RELAXED);
}

void transcript_note(long number, const uint64_t arg[6], long result)
{
    if (!head || (result < 0 && number != SYS_connect))
        return;
    switch (number) {
    case SYS_read: case SYS_recvfrom: case SYS_recvmsg: case SYS_write: case SYS_sendto: case SYS_sendmsg:
        note_transfer(number, arg, result);
        break;
    case SYS_writev:
        note_outputs(arg[0], (void *)arg[1], result);
        break;
    case SYS_splice: case SYS_sendfile: case SYS_copy_file_range:
        if (!(int)arg[number == SYS_sendfile] && has_stream[STDIN_FILENO])
            __atomic_fetch_add(&head->input_bytes, result, __ATOMIC_RELAXED);
        break;
    case SYS_openat:
        if ((arg[2] & O_ACCMODE) != O_WRONLY && !(arg[2] & (O_DIRECTORY | O_PATH | O_TRUNC)))
            note_file(result, (char *)arg[1]);
        break;
    case SYS_connect:
        if (head->pmix_port && (!result || result == -EINPROGRESS || head->launcher_is_gone))
            note_connection(arg[0], (void *)arg[1], arg[2]);
        break;
    case SYS_socketpair:
        note_pair((int *)arg[3]);
        break;
    case SYS_close:
        if ((int)arg[0] == launcher_socket)
            launcher_socket = -1;
        if ((unsigned)arg[0] < COUNT(has_stream))
            has_stream[(unsigned)arg[0]] = false;
    }
}
