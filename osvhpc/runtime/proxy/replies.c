/* What the proxy tells its guest: replies, signals, and the readiness of watched descriptors.
 * Changes of readiness come first, so a rank that has its reply sees what its call did. */
#include "edges.h"
#include "proxy.h"

#define FINAL (POLLHUP | POLLERR | POLLNVAL)
#define UNTOLD (-1)
#define HAD_EDGE (-2)

pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct pollfd *watches;
static int *told; /* for each watch, the events that the guest knows of */
static size_t watch_count;
static int64_t changes;

static size_t find_watch(int fd)
{
    size_t i = 0;
    while (i < watch_count && watches[i].fd != fd)
        i++;
    return i;
}

/* A busy descriptor could have edges without end, so this takes no more than there are watches. */
static void note_edges(void)
{
    size_t i;
    for (size_t left = watch_count; left && (i = find_watch(edges_take())) < watch_count; left--)
        told[i] = HAD_EDGE;
}

/* PARTS has room for the changes of readiness in its first place. */
static void send_after_news(struct iovec *parts, int count, uint32_t tag)
{
    struct buffer news = {0};
    pthread_mutex_lock(&lock);
    if (edges_descriptor() >= 0)
        note_edges();
    bool known = watch_count && TEMP_FAILURE_RETRY(poll(watches, watch_count, 0)) >= 0;
    for (size_t i = 0; known && i < watch_count; i++) {
        if (watches[i].revents == told[i])
            continue;
        int edge = told[i] == HAD_EDGE ? READY_EDGE : 0;
        told[i] = watches[i].revents;
        struct wire_message ready = {MESSAGE_READY, 0, watches[i].fd, ++changes << 16 | edge | (uint16_t)told[i]};
        buffer_add(&news, &ready, sizeof ready);
    }
    parts[0] = (struct iovec){news.data, news.size};
    unsigned messages = news.size / sizeof(struct wire_message) + (count > 1);
    if (messages && !connection_send(parts, count, messages) && tag)
        connection_defer(tag);
    pthread_mutex_unlock(&lock);
    if (news.size && !is_main_thread)
        serve_wake();
    buffer_free(&news);
}

void watches_report(void)
{
    send_after_news(&(struct iovec){0}, 1, 0);
}

void reply(const struct call *call, long result)
{
    struct wire_message message = {MESSAGE_REPLY, 0, call->wire.tag, result};
    struct iovec parts[9] = {[1] = {&message, sizeof message}};
    int count = call->wire.tag ? 2 : 1;
    if (call->wire.tag && result >= 0) {
        if (call->wire.flags & CALL_OPENS)
            parts[count++] = (struct iovec){(void *)&call->opened, sizeof call->opened};
        for (int i = 0; i < 6; i++) {
            size_t size = call->wire.output[i];
            if (size)
                parts[count++] = (struct iovec){call->buffer[i],
                                                call->wire.trimmed == i + 1 ? LESSER(size, (size_t)result) : size};
        }
    }
    for (int i = 2; i < count; i++)
        message.size += parts[i].iov_len;
    send_after_news(parts, count, call->wire.tag);
}

void send_signal(const void *info)
{
    struct wire_message message = {MESSAGE_SIGNAL, SIGNAL_INFO_SIZE, 0, 0};
    send_after_news((struct iovec[]){{0}, {&message, sizeof message}, {(void *)info, SIGNAL_INFO_SIZE}}, 3, 0);
}

long watch_add(struct call *call)
{
    int fd = call->arg[0];
    if (fd < 0)
        return -EBADF;
    pthread_mutex_lock(&lock);
    size_t i = find_watch(fd);
    if (i == watch_count) {
        watches = resize(watches, ++watch_count * sizeof *watches);
        told = resize(told, watch_count * sizeof *told);
        watches[i] = (struct pollfd){.fd = fd};
    }
    watches[i].events |= call->arg[1];
    told[i] = UNTOLD;
    if (watches[i].events & READY_EDGE)
        edges_add(fd, watches[i].events);
    pthread_mutex_unlock(&lock);
    return 0;
}

void watch_remove(int fd)
{
    pthread_mutex_lock(&lock);
    size_t i = find_watch(fd);
    if (i < watch_count) {
        if (watches[i].events & READY_EDGE)
            edges_remove(fd);
        watches[i] = watches[--watch_count];
        told[i] = told[watch_count];
    }
    pthread_mutex_unlock(&lock);
}

void watches_forget(void)
{
    pthread_mutex_lock(&lock);
    watch_count = 0;
    edges_forget();
    pthread_mutex_unlock(&lock);
}

int64_t watches_as_calls(struct buffer *calls)
{
    for (size_t i = 0; i < watch_count; i++)
        buffer_add(calls, &(struct wire_call){.number = CALL_WATCH, .value = {watches[i].fd, watches[i].events}},
                   sizeof(struct wire_call));
    return changes;
}

void watches_count_from(int64_t count)
{
    changes = count;
}

void watches_list(struct buffer *entries)
{
    pthread_mutex_lock(&lock);
    if (edges_descriptor() >= 0)
        buffer_add(entries, &(struct pollfd){edges_descriptor(), POLLIN, 0}, sizeof *watches);
    for (size_t i = 0; i < watch_count; i++)
        if (!(told[i] & FINAL))
            buffer_add(entries, &(struct pollfd){watches[i].fd, watches[i].events & ~told[i], 0}, sizeof *watches);
    pthread_mutex_unlock(&lock);
}
