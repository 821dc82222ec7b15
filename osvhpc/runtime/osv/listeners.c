/* When a listening socket closes, OSv frees twice each connection that nobody has accepted. */
#include <sys/socket.h>
#include <unistd.h>

#include "kernel.h"
#include "local.h"

void listener_empty(struct local_file *file)
{
    const struct linger reset = {.l_onoff = 1};
    osv_shut_socket(osv_file_socket(file->socket), SHUT_WR); /* shutdown() wants a connected one */
    for (int fd; (fd = accept(file->fd, NULL, NULL)) >= 0 || errno == ECONNABORTED;) {
        if (fd >= 0) {
            setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
            close(fd);
        }
    }
}
