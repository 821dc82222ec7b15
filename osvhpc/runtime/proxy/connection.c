/* The records between the proxy and its guest. They travel through a socket whose other end is a
 * serial port, or through rings in shared memory. ring.h says which, and how they keep their order. */
#include <sys/socket.h>

#include "proxy.h"
#include "ring.h"

#define RECEIVE_SIZE (128 * 1024)

int guest_socket = -1;
static struct buffer received;
static size_t parsed; /* of what was received */

static struct rings *rings; /* only the main thread uses them */
static uint32_t sent_by_port;
static bool guest_was_woken; /* since the last message in the ring */

static _Noreturn void refuse(const char *what)
{
    proxy_fail("try --guest linux", "the guest sent nonsense (%s)", what);
}

struct buffer *connection_unread(void)
{
    if (parsed)
        buffer_drop(&received, parsed);
    parsed = 0;
    return &received;
}

void connection_start(int fd)
{
    close(guest_socket);
    guest_socket = descriptor_set_aside(fd);
    received.size = parsed = 0;
}

void connection_receive(void)
{
    connection_unread();
    if (received.capacity <= received.size + RECEIVE_SIZE)
        received.data = resize(received.data, received.capacity = 2 * received.size + RECEIVE_SIZE + 1);
    ssize_t got = recv(guest_socket, received.data + received.size, RECEIVE_SIZE, MSG_DONTWAIT);
    if (got > 0) {
        received.size += got;
    } else if (!got || (errno != EAGAIN && errno != EINTR)) {
        pthread_mutex_lock(&lock);
        close(guest_socket);
        guest_socket = -1;
        pthread_mutex_unlock(&lock);
    }
}

/* The guest can change the ring at any moment, so a call is copied before it is looked at. */
static struct call *call_from_ring(size_t used)
{
    static char input[RING_ROOM];
    struct wire_call wire;
    if (used < sizeof wire)
        refuse("a call in its ring is cut off");
    ring_take(&rings->calls, &wire, sizeof wire);
    size_t size = call_size(&wire);
    if (!size || size > used)
        refuse("a call in its ring is cut off");
    ring_take(&rings->calls, input, size - sizeof wire);
    return call_copy(&wire, input);
}

static struct call *call_from_port(void)
{
    struct wire_call wire;
    if (received.size - parsed < sizeof wire)
        return NULL;
    const char *start = received.data + parsed;
    size_t size = call_size(memcpy(&wire, start, sizeof wire));
    if (!size)
        refuse("a call's buffer is too large");
    if (received.size - parsed < size)
        return NULL;
    parsed += size;
    if (rings)
        rings->calls.taken_from_port++;
    return call_copy(&wire, start + sizeof wire);
}

struct call *connection_next_call(void)
{
    size_t used = rings ? ring_used(&rings->calls) : 0;
    return used ? call_from_ring(used) : call_from_port();
}

/* If it fails, the main thread finds the socket closed. */
static void send_by_port(struct iovec *parts, int count, unsigned messages)
{
    sent_by_port += messages;
    while (count) {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
        ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(guest_socket, &message, MSG_NOSIGNAL));
        if (sent < 0)
            return;
        for (; count && (size_t)sent >= parts->iov_len; parts++, count--)
            sent -= parts->iov_len;
        if (count)
            *parts = (struct iovec){(char *)parts->iov_base + sent, parts->iov_len - sent};
    }
}

bool connection_send(struct iovec *parts, int count, unsigned messages)
{
    size_t size = 0, at = 0;
    for (int i = 0; i < count; i++)
        size += parts[i].iov_len;
    if (!is_main_thread || !rings || !ring_accepts(&rings->messages, sent_by_port, size)) {
        send_by_port(parts, count, messages);
        return false;
    }
    for (int i = 0; i < count; at += parts[i++].iov_len)
        ring_put(&rings->messages, at, parts[i].iov_base, parts[i].iov_len);
    ring_publish(&rings->messages, size);
    guest_was_woken = false;
    return true;
}

static void tell_by_port(uint32_t kind, uint64_t value)
{
    pthread_mutex_lock(&lock);
    send_by_port(&(struct iovec){&(struct wire_message){kind, 0, 0, value}, sizeof(struct wire_message)}, 1, 1);
    if (kind == MESSAGE_RINGS)
        sent_by_port = 0;
    pthread_mutex_unlock(&lock);
}

void connection_wake_guest(bool before_sleep)
{
    enum { GRACE_TURNS = 2000 }; /* microseconds, in which the guest's last store arrives */
    if (!rings || guest_was_woken)
        return;
    atomic_thread_fence(memory_order_seq_cst);
    for (int turn = 0; before_sleep && turn < GRACE_TURNS && ring_used(&rings->messages); turn++)
        continue;
    if (ring_used(&rings->messages) && !rings->messages.listens) {
        guest_was_woken = true;
        tell_by_port(MESSAGE_WAKE, 0);
    }
}

void connection_drop_rings(bool are_ours)
{
    if (rings && are_ours) {
        connection_wake_guest(true);
        rings->calls.listens = false;
        rings->token = 0;
    }
    rings = NULL;
}

/* After a move, the guest's memory may no longer be the one that is mapped here. The token shows. */
long connection_use_rings(struct call *call)
{
    uint64_t place = call->arg[0], token = call->arg[1];
    connection_drop_rings(true);
    rings = token && place % RINGS_SIZE == 0 ? shared_at(place, RINGS_SIZE) : NULL;
    if (rings && rings->token != token)
        rings = NULL;
    if (rings)
        rings->proxy_has_ram = shared_has_ram();
    tell_by_port(MESSAGE_RINGS, rings ? token : 0);
    return 0;
}

void connection_defer(uint32_t tag)
{
    if (is_main_thread && rings)
        rings->deferred = tag;
}

bool connection_has_rings(void)
{
    return rings;
}

bool connection_has_call(void)
{
    return rings && ring_used(&rings->calls);
}

void connection_listen(bool listens)
{
    if (rings && rings->calls.listens != listens) {
        rings->calls.listens = listens;
        atomic_thread_fence(memory_order_seq_cst);
    }
}
