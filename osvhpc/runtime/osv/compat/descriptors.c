/* OSv's libc has no getdents64 and no cheap poll, and its close can crash on a socket. These
 * functions go to the kernel's own instead. */
#include "compat/descriptors.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "compat/osv_symbols.h"

void *socket_hold(int fd)
{
    void *socket = NULL;
    osv_hold_file(fd, &socket);
    return socket;
}

short socket_poll(void *socket, short events)
{
    return osv_poll_socket(socket, events);
}

static void stop_lingering(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){0}, sizeof(struct linger));
}

/* OSv crashes on both ways to reset a connection by closing. It frees twice each connection that a
 * listener has not accepted, and with SO_LINGER v0.57.0 asserts on packets that are still queued.
 * So both kinds get an orderly close instead. */
void socket_release(void *socket, int fd, bool listens)
{
    stop_lingering(fd);
    if (listens)
        osv_shut_socket(osv_file_socket(socket), SHUT_WR); /* shutdown() wants a connected one */
    for (int queued; listens && ((queued = accept(fd, NULL, NULL)) >= 0 || errno == ECONNABORTED);) {
        if (queued >= 0) {
            stop_lingering(queued);
            close(queued);
        }
    }
    osv_release_file(socket);
}

long folder_read(int fd, void *entries, size_t size)
{
    return osv_read_folder(fd, entries, size);
}
