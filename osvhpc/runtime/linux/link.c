/* A connection to a proxy on the host, which makes system calls there: a rank's own proxy for the
 * launcher's descriptors, or the guest's file proxy. */
#include <sys/signalfd.h>

#include "guest.h"

#define HOLD_SECONDS 3

struct pending {
    struct pending *next;
    void *output;
    uint32_t room, tag;
    bool trimmed, answered;
    long result;
    pthread_cond_t done;
};

struct link {
    int port;
    signal_receiver *receiver;
    void *owner;
    pthread_mutex_t sending, lock;
    uint32_t last_tag;
    struct pending *pending;
    bool broken;
    char input[65536]; /* what has been read, from start to end */
    size_t start, end;
};

/* Read-locked by every call. */
static pthread_rwlock_t calls = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
static bool held;

bool links_hold(void)
{
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    limit.tv_sec += HOLD_SECONDS;
    return held = held || !pthread_rwlock_timedwrlock(&calls, &limit);
}

void links_release(void)
{
    if (held)
        pthread_rwlock_unlock(&calls);
    held = false;
}

static bool take(struct link *link, void *to, size_t size)
{
    for (size_t part; size; size -= part, to = (char *)to + part) {
        if (link->start == link->end) {
            ssize_t got = read(link->port, link->input, sizeof link->input);
            if (got <= 0)
                return false;
            link->start = 0;
            link->end = got;
        }
        part = LESSER(size, link->end - link->start);
        memcpy(to, link->input + link->start, part);
        link->start += part;
    }
    return true;
}

static void answer(struct link *link, struct pending *call, long result)
{
    pthread_mutex_lock(&link->lock);
    struct pending **slot = &link->pending;
    while (*slot != call)
        slot = &(*slot)->next;
    *slot = call->next;
    call->result = result;
    call->answered = true;
    pthread_cond_signal(&call->done);
    pthread_mutex_unlock(&link->lock);
}

static bool receive_one(struct link *link)
{
    struct wire_message message;
    struct signalfd_siginfo info;
    if (!take(link, &message, sizeof message))
        return false;
    if (message.kind == MESSAGE_SIGNAL) {
        if (message.size != sizeof info || !take(link, &info, sizeof info) || info.ssi_signo - 1 >= 64)
            return false;
        link->receiver(link->owner, info.ssi_signo, info.ssi_code);
        return true;
    }
    pthread_mutex_lock(&link->lock);
    struct pending *call = link->pending;
    while (call && call->tag != message.subject)
        call = call->next;
    pthread_mutex_unlock(&link->lock);
    if (!call || message.kind != MESSAGE_REPLY || message.size > call->room ||
        (call->trimmed && call->room && message.value > message.size) || !take(link, call->output, message.size))
        return false;
    answer(link, call, message.value);
    return true;
}

static void *receive(void *argument)
{
    struct link *link = argument;
    while (receive_one(link))
        continue;
    pthread_mutex_lock(&link->lock);
    link->broken = true;
    pthread_mutex_unlock(&link->lock);
    link->receiver(link->owner, SIGKILL, SI_KERNEL);
    while (link->pending)
        answer(link, link->pending, -EPIPE);
    pthread_mutex_lock(&link->sending);
    close(link->port); /* another rank may have it now */
    link->port = -1;
    pthread_mutex_unlock(&link->sending);
    return NULL;
}

struct link *link_open(int port, signal_receiver *receiver, void *owner)
{
    struct link *link = allocate(sizeof *link);
    *link = (struct link){.port = port, .receiver = receiver, .owner = owner,
                          .sending = PTHREAD_MUTEX_INITIALIZER, .lock = PTHREAD_MUTEX_INITIALIZER};
    start_thread(receive, link, -1);
    return link;
}

static void send_cancel(struct link *link, const struct cancellation *cancellation)
{
    struct wire_call header = {.number = CALL_CANCEL, .value = {cancellation->tag}};
    if (cancellation->wanted && cancellation->tag)
        write_all(link->port, &header, sizeof header);
}

void host_cancel(struct link *link, struct cancellation *cancellation)
{
    pthread_mutex_lock(&link->sending);
    cancellation->wanted = true;
    send_cancel(link, cancellation);
    pthread_mutex_unlock(&link->sending);
}

static void send_call(struct link *link, const struct host_call *call, uint32_t tag)
{
    struct wire_call header = {.tag = tag, .number = call->number, .flags = call->flags};
    struct buffer message = {0};
    buffer_add(&message, &header, sizeof header);
    for (size_t i = 0; i < COUNT(call->arguments); i++) {
        const struct host_argument *argument = &call->arguments[i];
        header.value[i] = argument->value;
        header.input[i] = argument->input ? argument->size : 0;
        header.output[i] = argument->output ? argument->size : 0;
        if (argument->trimmed)
            header.trimmed = i + 1;
        buffer_add(&message, argument->input, header.input[i]);
    }
    memcpy(message.data, &header, sizeof header);
    pthread_mutex_lock(&link->sending);
    write_all(link->port, message.data, message.size); /* the reader finds a broken line */
    if (call->cancellation) {
        call->cancellation->tag = tag;
        send_cancel(link, call->cancellation);
    }
    pthread_mutex_unlock(&link->sending);
    buffer_free(&message);
}

void host_tell(struct link *link, const struct host_call *call)
{
    pthread_rwlock_rdlock(&calls);
    send_call(link, call, 0);
    pthread_rwlock_unlock(&calls);
}

long host_call(struct link *link, const struct host_call *call)
{
    struct pending pending = {.result = -EPIPE, .done = PTHREAD_COND_INITIALIZER};
    if (call->opened)
        pending.output = call->opened, pending.room = sizeof *call->opened;
    for (size_t i = 0; i < COUNT(call->arguments); i++) {
        if (call->arguments[i].output)
            pending.output = call->arguments[i].output, pending.room = call->arguments[i].size;
        pending.trimmed |= call->arguments[i].trimmed;
    }
    pthread_rwlock_rdlock(&calls);
    pthread_mutex_lock(&link->lock);
    if (!link->broken) {
        pending.tag = ++link->last_tag ?: ++link->last_tag;
        pending.next = link->pending;
        link->pending = &pending;
        pthread_mutex_unlock(&link->lock);
        send_call(link, call, pending.tag);
        pthread_mutex_lock(&link->lock);
        while (!pending.answered)
            pthread_cond_wait(&pending.done, &link->lock);
    }
    pthread_mutex_unlock(&link->lock);
    pthread_rwlock_unlock(&calls);
    return pending.result;
}
