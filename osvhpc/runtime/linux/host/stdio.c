/* Gives a rank, for each descriptor that its rank proxy inherited, one of the same kind. */
#include <limits.h>
#include <pty.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "guest.h"

#define MEMORY_DEVICES 1 /* the major number of /dev/null, /dev/zero and their like */

static int copy_of(int fd)
{
    return fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

static int access_of(const struct stream_end *end)
{
    return end->host.flags & O_ACCMODE;
}

/* An input file, a folder or a memory device can be opened here too, and then it can seek. */
static bool reopen(struct connection *connection, struct stream_end *end)
{
    int host = end->host.number;
    char name[32], path[PATH_MAX] = "";
    struct stat theirs, ours;
    bool is_input = access_of(end) == O_RDONLY && (S_ISREG(end->host.mode) || S_ISDIR(end->host.mode));
    if ((!is_input && !S_ISCHR(end->host.mode)) ||
        HOST(connection, SYS_fstat, NUMBER(host), OUTPUT(&theirs, sizeof theirs)) ||
        (!is_input && major(theirs.st_rdev) != MEMORY_DEVICES))
        return false;
    snprintf(name, sizeof name, "/proc/self/fd/%d", host);
    if (HOST(connection, SYS_readlinkat, NUMBER(AT_FDCWD), TEXT(name), OUTPUT_UP_TO(path, sizeof path - 1),
             NUMBER(sizeof path - 1)) < 0 ||
        (end->fd = open(path, access_of(end) | O_CLOEXEC | O_NOCTTY)) < 0)
        return false;
    if (is_input && (fstat(end->fd, &ours) || ours.st_size != theirs.st_size ||
                     memcmp(&ours.st_mtim, &theirs.st_mtim, sizeof ours.st_mtim))) {
        close(end->fd);
        return false;
    }
    if ((end->reopened = is_input && S_ISREG(theirs.st_mode)))
        MUST(lseek(end->fd, HOST(connection, SYS_lseek, NUMBER(host), NUMBER(0), NUMBER(SEEK_CUR)), SEEK_SET));
    return true;
}

/* The host's terminal already echoes, edits lines and turns keys into signals. */
static void open_terminal(int *ours, int *theirs)
{
    struct termios modes;
    MUST(*ours = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
    MUST(unlockpt(*ours));
    MUST(*theirs = open(ptsname(*ours), O_RDWR | O_NOCTTY | O_CLOEXEC));
    MUST(tcgetattr(*theirs, &modes));
    modes.c_iflag = modes.c_oflag = 0;
    modes.c_lflag = ICANON;
    MUST(tcsetattr(*theirs, TCSANOW, &modes));
}

static void open_stream(struct relays *relays, struct stream_end *end, uid_t owner)
{
    int pair[2], host = end->host.number, access = access_of(end);
    bool reads = access != O_WRONLY, writes = access != O_RDONLY;
    if (S_ISSOCK(end->host.mode)) {
        MUST(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair));
    } else {
        /* A pipe has one direction. A read-write descriptor becomes input if it is stdin, else output. */
        reads = reads && (!writes || host == STDIN_FILENO);
        writes = writes && (!reads || S_ISCHR(end->host.mode));
        if (S_ISCHR(end->host.mode))
            open_terminal(&pair[!reads ? 0 : 1], &pair[!reads ? 1 : 0]);
        else
            MUST(pipe2(pair, O_CLOEXEC));
    }
    int ours = pair[reads];
    end->fd = pair[!reads];
    MUST(fchown(end->fd, owner, -1)); /* or /dev/stdout would not open */
    if (writes)
        relay_to_host(relays, copy_of(ours), host);
    if (reads)
        relay_to_guest(relays, copy_of(ours), host);
    close(ours);
}

/* Descriptors for one output, as after 2>&1, share a pipe, or their lines would change order. */
static const struct stream_end *same_output(const struct stream_end *first, const struct stream_end *end)
{
    for (; first < end; first++)
        if (first->host.device == end->host.device && first->host.inode == end->host.inode &&
            access_of(first) == access_of(end) && access_of(end) != O_RDONLY &&
            (first->host.number != STDIN_FILENO || !S_ISREG(end->host.mode)))
            return first;
    return NULL;
}

void streams_open(struct relays *relays, struct stream_end *ends, size_t count, uid_t owner)
{
    for (struct stream_end *end = ends; end < ends + count; end++) {
        const struct stream_end *earlier = same_output(ends, end);
        if (earlier)
            MUST(end->fd = copy_of(earlier->fd));
        else if (!reopen(relays->connection, end))
            open_stream(relays, end, owner);
    }
}

void streams_release(struct stream_end *ends, size_t count)
{
    for (struct stream_end *end = ends; end < ends + count; end++)
        if (!end->reopened)
            close(end->fd);
}

/* Whoever reads an input file next goes on from where the rank stopped. */
void streams_finish(struct connection *connection, struct stream_end *ends, size_t count)
{
    for (struct stream_end *end = ends; end < ends + count; end++) {
        if (!end->reopened)
            continue;
        HOST(connection, SYS_lseek, NUMBER(end->host.number), NUMBER(lseek(end->fd, 0, SEEK_CUR)), NUMBER(SEEK_SET));
        close(end->fd);
    }
}
