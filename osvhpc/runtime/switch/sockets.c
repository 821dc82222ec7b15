/* A port on a stream socket: a guest's virtio adapter behind QEMU, or a TCP trunk to another node. */
#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include "switch.h"

struct socket_port {
    struct port port;
    int fd;
    struct reassembly bytes;
};

bool reassemble(struct port *port, struct reassembly *bytes)
{
    size_t at = 0;
    for (uint32_t size; bytes->size - at >= LENGTH_BYTES; at += LENGTH_BYTES + size) {
        memcpy(&size, bytes->data + at, LENGTH_BYTES);
        /* QEMU passes on frames of up to 68 KiB. Those that are too large for the job are skipped. */
        if ((size = ntohl(size)) > 2 * LARGEST_FRAME)
            return false;
        if (size > bytes->size - at - LENGTH_BYTES)
            break;
        const char *start = bytes->data + at + LENGTH_BYTES;
        struct frame frame = {.head_size = size < sizeof(struct packet) ? size : sizeof(struct packet)};
        memcpy(frame.head.bytes, start, frame.head_size);
        frame.body = start + frame.head_size;
        frame.body_size = size - frame.head_size;
        if (size <= LARGEST_FRAME)
            forward(port, &frame);
    }
    if (at)
        memmove(bytes->data, bytes->data + at, bytes->size -= at);
    return true;
}

static bool receive(struct port *port)
{
    struct socket_port *own = (struct socket_port *)port;
    struct reassembly *bytes = &own->bytes;
    ssize_t got = port->broken ? 0 : recv(own->fd, bytes->data + bytes->size, sizeof bytes->data - bytes->size, MSG_DONTWAIT);
    if (got < 0 && (errno == EAGAIN || errno == EINTR))
        return false;
    bytes->size += got > 0 ? got : 0;
    if (got <= 0 || !reassemble(port, bytes))
        port_break(port, own->fd);
    return true;
}

/* An error needs no handling here, since the socket then reads as ended. */
static size_t write_parts(struct port *port, const struct iovec parts[2])
{
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = 2};
    ssize_t sent = sendmsg(((struct socket_port *)port)->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    return sent > 0 ? sent : 0;
}

static void await_room(struct port *port, bool wanted)
{
    port_ask_for_room(((struct socket_port *)port)->fd, wanted);
}

static void release(struct port *port)
{
    int fd = ((struct socket_port *)port)->fd;
    port_unwatch(fd);
    close(fd);
}

struct port *socket_port(int fd, struct guest *guest)
{
    static const struct port_kind kind = {receive, write_parts, await_room, release, false};
    struct socket_port *own = port_create(&kind, sizeof *own, guest);
    port_watch(&own->port, own->fd = fd);
    return &own->port;
}
