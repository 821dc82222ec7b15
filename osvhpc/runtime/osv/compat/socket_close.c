/* OSv crashes on the two ways to reset a connection by closing. It frees twice each one that a
 * listener has not accepted, and with SO_LINGER v0.57.0 asserts on packets that were still queued.
 * So both kinds are closed in order instead. */
#include <sys/socket.h>
#include <unistd.h>

#include "compat/osv_symbols.h"
#include "fs/local/local.h"

static void stop_lingering(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){0}, sizeof(struct linger));
}

void socket_prepare_close(struct local_file *file)
{
    stop_lingering(file->fd);
    if (!file->listens)
        return;
    osv_shut_socket(osv_file_socket(file->socket), SHUT_WR); /* shutdown() wants a connected one */
    for (int fd; (fd = accept(file->fd, NULL, NULL)) >= 0 || errno == ECONNABORTED;) {
        if (fd >= 0) {
            stop_lingering(fd);
            close(fd);
        }
    }
}
