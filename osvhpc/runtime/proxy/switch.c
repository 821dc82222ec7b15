/* A rank has one serial port, however many processes it starts. This process shares the port among
 * their proxies, each of which has a channel. It never waits for one of them, and passes on only
 * whole records, so a proxy that is stopped or killed harms no other. */
#include <dirent.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "saving.h"

#define MOST_QUEUED (64 << 20) /* for a proxy that does not read; then its channel is closed */
#define ROOM_IN_PORT (1 << 20) /* while more than this waits for the guest, no proxy is heard */

struct end {
    int fd;
    uint32_t channel;
    struct buffer in, out;
};

static struct end port, *proxies;
static size_t proxy_count;
static uint64_t calling, answering; /* the channels that the port's two directions are set to */
static int agent = -1;              /* while the job is being saved */

static struct end *find_proxy(uint64_t channel)
{
    for (size_t i = 0; i < proxy_count; i++)
        if (proxies[i].channel == channel && proxies[i].fd >= 0)
            return &proxies[i];
    return NULL;
}

static void tell_guest(uint32_t kind, uint32_t channel)
{
    buffer_add(&port.out, &(struct wire_message){kind, 0, channel, 0}, sizeof(struct wire_message));
}

static void hang_up(struct end *proxy)
{
    tell_guest(MESSAGE_GONE, proxy->channel);
    close(proxy->fd);
    proxy->fd = -1;
    buffer_free(&proxy->in);
    buffer_free(&proxy->out);
}

static void accept_proxies(int control)
{
    for (;;) {
        struct end new = {.fd = -1};
        union {
            struct cmsghdr head;
            char room[CMSG_SPACE(sizeof(int))];
        } rights;
        struct msghdr message = {.msg_iov = &(struct iovec){&new.channel, sizeof new.channel}, .msg_iovlen = 1,
                                 .msg_control = &rights, .msg_controllen = sizeof rights};
        if (recvmsg(control, &message, MSG_DONTWAIT) != sizeof new.channel)
            return;
        if (message.msg_controllen >= CMSG_LEN(sizeof(int)))
            memcpy(&new.fd, CMSG_DATA(&rights.head), sizeof new.fd);
        if (new.fd < 0 || find_proxy(new.channel)) {
            hang_up(&new);
            continue;
        }
        proxies = resize(proxies, (proxy_count + 1) * sizeof new);
        proxies[proxy_count++] = new;
    }
}

/* False once the other side has hung up. */
static bool receive(struct end *end)
{
    static char block[65536];
    ssize_t got = recv(end->fd, block, sizeof block, MSG_DONTWAIT);
    buffer_add(&end->in, block, GREATER(got, 0));
    return got > 0 || (got && errno == EAGAIN);
}

static void send_queued(struct end *end)
{
    ssize_t sent = end->out.size ? send(end->fd, end->out.data, end->out.size, MSG_DONTWAIT | MSG_NOSIGNAL) : 0;
    if (sent > 0 || (sent && errno != EAGAIN))
        buffer_drop(&end->out, sent > 0 ? (size_t)sent : end->out.size);
}

static void pass_calls(void)
{
    struct wire_call call;
    size_t at = 0;
    for (size_t size; port.in.size - at >= sizeof call; at += size) {
        if (!(size = call_size(memcpy(&call, port.in.data + at, sizeof call))))
            _exit(1);
        if (port.in.size - at < size)
            break;
        struct end *proxy = find_proxy(calling);
        if (call.number == CALL_CHANNEL)
            calling = call.value[0];
        else if (proxy && proxy->out.size > MOST_QUEUED)
            hang_up(proxy);
        else if (proxy)
            buffer_add(&proxy->out, port.in.data + at, size);
    }
    if (at)
        buffer_drop(&port.in, at);
}

static void pass_messages(struct end *proxy)
{
    struct wire_message message;
    size_t whole = 0;
    while (proxy->in.size - whole >= sizeof message) {
        memcpy(&message, proxy->in.data + whole, sizeof message);
        if (proxy->in.size - whole - sizeof message < message.size)
            break;
        whole += sizeof message + message.size;
    }
    if (!whole)
        return;
    if (answering != proxy->channel)
        tell_guest(MESSAGE_CHANNEL, answering = proxy->channel);
    buffer_add(&port.out, proxy->in.data, whole);
    buffer_drop(&proxy->in, whole);
}

static struct pollfd wanted(const struct end *end, bool listens)
{
    short events = (listens ? POLLIN : 0) | (end->out.size ? POLLOUT : 0);
    return (struct pollfd){events ? end->fd : -1, events, 0};
}

void switch_start_at(uint64_t calling_channel, uint64_t answering_channel)
{
    calling = calling_channel;
    answering = answering_channel;
}

static bool has_news(const struct end *end)
{
    return end->out.size || poll(&(struct pollfd){end->fd, POLLIN, 0}, 1, 0);
}

/* The switch never freezes. It is idle once the guest has stopped and all that was sent has arrived. */
static void answer_agent(void)
{
    struct message order;
    struct buffer channels = {0}, message;
    bool is_idle = !has_news(&port);
    if (!message_receive(agent, &order)) {
        close(agent);
        agent = -1;
        return;
    }
    message_free(&order);
    for (size_t i = 0; i < proxy_count; i++) {
        is_idle &= !has_news(&proxies[i]);
        buffer_add(&channels, &proxies[i].channel, sizeof(uint32_t));
    }
    message_start(&message, "switch", 5);
    message_add_number(&message, is_idle);
    message_add_bytes(&message, channels.data ?: "", channels.size);
    message_add_number(&message, calling);
    message_add_number(&message, answering);
    message_add_bytes(&message, port.in.data ?: "", port.in.size);
    message_send(agent, &message);
    buffer_free(&channels);
}

static void take_turn(int control)
{
    size_t count = proxy_count, kept = 0;
    struct pollfd *entries = resize(NULL, (count + 3) * sizeof *entries);
    for (size_t i = 0; i < count; i++)
        entries[i] = wanted(&proxies[i], port.out.size < ROOM_IN_PORT);
    entries[count] = wanted(&port, true);
    entries[count + 1] = (struct pollfd){count ? control : -1, POLLIN, 0};
    entries[count + 2] = (struct pollfd){agent < 0 ? freeze_socket : agent, POLLIN, 0};
    poll(entries, count + 3, -1);

    for (size_t i = 0; i < count; i++) {
        if (entries[i].revents & ~POLLOUT && !receive(&proxies[i]))
            hang_up(&proxies[i]);
        pass_messages(&proxies[i]);
    }
    accept_proxies(control); /* before the guest can hear of a new one, or this loop end for want of any */
    if (entries[count].revents & ~POLLOUT && !receive(&port))
        _exit(0);
    pass_calls();
    send_queued(&port);
    for (size_t i = 0; i < proxy_count; i++) {
        send_queued(&proxies[i]);
        if (proxies[i].fd >= 0)
            proxies[kept++] = proxies[i];
    }
    proxy_count = kept;
    if (entries[count + 2].revents && agent < 0)
        agent = freeze_report(-1, false);
    else if (entries[count + 2].revents)
        answer_agent();
    free(entries);
}

/* A launcher waits until all who hold a rank's streams have closed them. */
static void close_all_but(int one, int other)
{
    for (int fd = -1; (fd = descriptor_next(fd)) >= 0;)
        close(fd);
    DIR *listing = opendir("/proc/self/fd");
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        int fd = atoi(entry->d_name);
        if (*entry->d_name != '.' && fd != one && fd != other && fd != freeze_socket && fd != dirfd(listing))
            close(fd);
    }
    if (listing)
        closedir(listing);
}

void switch_run(int guest, int control, const struct buffer *unread)
{
    struct rlimit files;
    pthread_mutex_unlock(&lock); /* the fork was made under it */
    prctl(PR_SET_NAME, "osvhpc-switch");
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    close_all_but(guest, control);
    if (chdir("/"))
        _exit(1);
    port.fd = guest;
    buffer_add(&port.in, unread->data, unread->size);
    accept_proxies(control);
    pass_calls();
    while (proxy_count || port.out.size)
        take_turn(control);
    _exit(0);
}
