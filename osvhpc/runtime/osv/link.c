/* OSv cannot write to the host's files. A rank's stand-in can, so calls are sent to it. */
#include "link.h"

#include <sys/signalfd.h>
#include <sys/stat.h>
#include <x86intrin.h>

#include "local.h"
#include "memory.h"
#include "port.h"

#define PATIENT_TICKS 1000000 /* about as long as an interrupt would take */
#define LARGEST_MESSAGE (8 << 20) /* six buffers of 1 MiB, and a struct stat */
#define MOST_HOST_DESCRIPTORS (1 << 20)

struct pending {
    struct pending *next;
    struct task *task;
    uint32_t tag;
    bool answered;
    long result;
    struct buffer data;
};

struct readiness {
    short events;
    unsigned changes;
    uint64_t latest;
};

struct arriving {
    struct wire_message message;
    size_t header_size;
    struct buffer data;
};

struct link {
    struct rank *rank;
    unsigned port;
    uint32_t last_tag; /* under the rank's lock, as all sending is */
    bool box_taken;    /* likewise */

    struct arriving arriving; /* the interrupt thread's alone */

    pthread_mutex_t lock; /* the interrupt thread takes this one, and never the rank's */
    bool broken;
    struct pending *pending;
    struct task *pollers;
    struct buffer signals;
    struct readiness *ready;
    size_t ready_count;
};

static void wake_pollers(struct link *link)
{
    for (struct task *task = link->pollers; task; task = task->next_poller)
        task_wake(task);
}

static void note_ready(struct link *link, size_t host, uint64_t news)
{
    if (host >= link->ready_count) {
        size_t count = 2 * host + 16;
        link->ready = resize(link->ready, count * sizeof *link->ready);
        memset(link->ready + link->ready_count, 0, (count - link->ready_count) * sizeof *link->ready);
        link->ready_count = count;
    }
    if (news < link->ready[host].latest) /* the box has overtaken the line, or the line the box */
        return;
    link->ready[host] = (struct readiness){news, link->ready[host].changes + 1, news};
    wake_pollers(link);
}

/* Takes the data. */
static void handle_message(struct link *link, const struct wire_message *message, struct buffer *data)
{
    pthread_mutex_lock(&link->lock);
    if (message->kind == MESSAGE_READY) {
        note_ready(link, message->subject, message->value);
    } else if (message->kind == MESSAGE_SIGNAL) {
        buffer_add(&link->signals, data->data, data->size);
        task_wake(link->rank->supervisor);
    } else {
        for (struct pending *call = link->pending; call; call = call->next) {
            if (call->tag != message->subject || call->answered)
                continue;
            call->answered = true;
            call->result = message->value;
            call->data = *data;
            *data = (struct buffer){0};
            task_wake(call->task);
        }
    }
    pthread_mutex_unlock(&link->lock);
    buffer_free(data);
}

static bool is_sound(const struct wire_message *message)
{
    if (message->kind == MESSAGE_READY)
        return !message->size && (uint64_t)message->subject < MOST_HOST_DESCRIPTORS;
    if (message->kind == MESSAGE_SIGNAL)
        return message->size == sizeof(struct signalfd_siginfo);
    return message->kind == MESSAGE_REPLY && message->size <= LARGEST_MESSAGE;
}

static void break_off(struct link *link)
{
    pthread_mutex_lock(&link->lock);
    link->broken = true;
    for (struct pending *call = link->pending; call; call = call->next)
        task_wake(call->task);
    task_wake(link->rank->supervisor);
    pthread_mutex_unlock(&link->lock);
}

/* False once a malformed message has come, since the start of the next one is then unknown. */
static bool take_in(struct link *link, struct arriving *next, const char *data, size_t size)
{
    for (size_t part; size; size -= part, data += part) {
        if (next->header_size < sizeof next->message) {
            part = LESSER(size, sizeof next->message - next->header_size);
            memcpy((char *)&next->message + next->header_size, data, part);
            if ((next->header_size += part) < sizeof next->message)
                continue;
            if (!is_sound(&next->message)) {
                next->header_size = 0;
                return false;
            }
            next->data.capacity = next->message.size + 1;
            next->data.data = resize(NULL, next->data.capacity);
        } else {
            part = LESSER(size, next->message.size - next->data.size);
            buffer_add(&next->data, data, part);
        }
        if (next->data.size == next->message.size) {
            handle_message(link, &next->message, &next->data);
            next->header_size = 0;
        }
    }
    return true;
}

static void receive(void *owner, const void *data, size_t size)
{
    struct link *link = owner;
    if (!data || link_broken(link) || !take_in(link, &link->arriving, data, size))
        break_off(link);
}

struct link *link_open(struct rank *rank, unsigned port)
{
    struct link *link = allocate(sizeof *link);
    link->rank = rank;
    link->port = port;
    pthread_mutex_init(&link->lock, NULL);
    if (!port || port_open(port, receive, link))
        return link;
    free(link);
    return NULL;
}

bool link_await_host(struct link *link)
{
    return !link->port || port_await_host(link->port);
}

void link_close(struct link *link)
{
    if (link->port)
        port_close(link->port);
    buffer_free(&link->arriving.data);
    buffer_free(&link->signals);
    pthread_mutex_destroy(&link->lock);
    free(link->ready);
    free(link);
}

bool link_broken(struct link *link)
{
    pthread_mutex_lock(&link->lock);
    bool broken = link->broken;
    pthread_mutex_unlock(&link->lock);
    return broken;
}

static void send_call(struct link *link, const struct host_call *call, uint32_t tag, int flags)
{
    struct wire_call header = {.tag = tag, .number = call->number, .trimmed = call->trimmed,
                               .flags = flags | call->flags | (call->opened ? CALL_OPENS : 0)};
    struct buffer message = {0};
    for (int i = 0; i < 6; i++) {
        header.value[i] = call->arg[i].value;
        header.input[i] = call->arg[i].input_size;
        header.output[i] = call->arg[i].output_size;
    }
    buffer_add(&message, &header, sizeof header);
    for (int i = 0; i < 6; i++)
        buffer_add(&message, call->arg[i].input, call->arg[i].input_size);
    port_write(link->port, message.data, message.size);
    buffer_free(&message);
}

void host_tell(struct link *link, const struct host_call *call)
{
    if (link->port)
        send_call(link, call, 0, 0);
    else
        alone_hear(link->rank, call);
}

static void read_box(struct link *link, const struct mailbox *box)
{
    struct arriving next = {0};
    uint32_t size = *(const volatile uint32_t *)&box->head.size;
    if (!take_in(link, &next, box->messages, LESSER(size, sizeof box->messages)) || next.header_size)
        break_off(link);
    buffer_free(&next.data);
}

/* Watches the box for a moment. If the reply is not there by then, it will come down the line. */
static void call_boxed(struct link *link, const struct host_call *call, uint32_t tag, struct mailbox *box)
{
    volatile uint32_t *answered = &box->head.tag;
    link->box_taken = true;
    *answered = 0; /* an earlier rank had this port, and the same tags */
    send_call(link, call, tag, CALL_MAILBOX);
    pthread_mutex_unlock(&link->rank->lock);
    for (uint64_t start = __rdtsc(); *answered != tag && __rdtsc() - start < PATIENT_TICKS;)
        continue;
    pthread_mutex_lock(&link->rank->lock);
    if (*answered == tag && window_box(link->rank, link->port))
        read_box(link, box);
    else
        host_tell(link, &(struct host_call){.number = CALL_REPEAT, .arg = {VALUE(tag)}});
    link->box_taken = false;
}

static long unpack_reply(struct task *task, const struct host_call *call, struct pending *reply)
{
    const char *from = reply->data.data, *end = from + reply->data.size;
    if (call->opened) {
        if (reply->data.size < sizeof *call->opened)
            return -EIO;
        memcpy(call->opened, from, sizeof *call->opened);
        from += sizeof *call->opened;
    }
    for (int i = 0; i < 6; i++) {
        const struct host_argument *arg = &call->arg[i];
        size_t size = arg->output_size;
        if (call->trimmed == i + 1)
            size = LESSER(size, (size_t)reply->result);
        if (size > (size_t)(end - from))
            return -EIO;
        if (arg->in_rank && copy_out(task, (uint64_t)arg->output, from, size))
            return -EFAULT;
        if (!arg->in_rank && size)
            memcpy(arg->output, from, size);
        from += size;
    }
    return reply->result;
}

long host_call(struct task *task, const struct host_call *call)
{
    return task->rank->view ? local_route(task, call) : link_call(task, call);
}

long link_call(struct task *task, const struct host_call *call)
{
    struct link *link = task->rank->link;
    struct pending pending = {.task = task, .result = -EIO};
    bool cancelled = false, is_supervisor = task == task->rank->supervisor;
    while (!(pending.tag = ++link->last_tag))
        continue;

    pthread_mutex_lock(&link->lock);
    pending.next = link->pending;
    link->pending = &pending;
    pthread_mutex_unlock(&link->lock);
    struct mailbox *box = link->box_taken || call->flags & CALL_BLOCKS ? NULL : window_box(task->rank, link->port);
    if (box)
        call_boxed(link, call, pending.tag, box);
    else
        send_call(link, call, pending.tag, 0);

    pthread_mutex_lock(&link->lock);
    while (!pending.answered && !link->broken && (!task->rank->ending || is_supervisor)) {
        pthread_mutex_unlock(&link->lock);
        if (call->flags & CALL_BLOCKS && task_interrupted(task) && !cancelled) {
            host_tell(link, &(struct host_call){.number = CALL_CANCEL, .arg = {VALUE(pending.tag)}});
            cancelled = true;
        }
        task_sleep(task, NEVER);
        pthread_mutex_lock(&link->lock);
    }
    struct pending **place = &link->pending;
    while (*place != &pending)
        place = &(*place)->next;
    *place = pending.next;
    pthread_mutex_unlock(&link->lock);

    long result = pending.result < 0 ? pending.result : unpack_reply(task, call, &pending);
    buffer_free(&pending.data);
    return result == -EINTR ? -ERESTART_IF_ASKED : result;
}

bool link_take_signal(struct link *link, siginfo_t *info)
{
    struct signalfd_siginfo from;
    pthread_mutex_lock(&link->lock);
    bool found = link->signals.size >= sizeof from;
    if (found) {
        memcpy(&from, link->signals.data, sizeof from);
        buffer_drop(&link->signals, sizeof from);
        *info = (siginfo_t){.si_signo = from.ssi_signo, .si_code = from.ssi_code};
        info->si_pid = from.ssi_code == SI_TIMER ? from.ssi_tid : from.ssi_pid;
        info->si_uid = from.ssi_code == SI_TIMER ? from.ssi_overrun : from.ssi_uid;
        info->si_ptr = (void *)from.ssi_ptr;
    }
    pthread_mutex_unlock(&link->lock);
    return found;
}

short link_events(struct link *link, int host, unsigned *changes)
{
    struct readiness ready = {0};
    pthread_mutex_lock(&link->lock);
    if ((size_t)host < link->ready_count)
        ready = link->ready[host];
    pthread_mutex_unlock(&link->lock);
    if (changes)
        *changes = ready.changes;
    return ready.events;
}

void link_add_poller(struct task *task)
{
    struct link *link = task->rank->link;
    pthread_mutex_lock(&link->lock);
    task->next_poller = link->pollers;
    link->pollers = task;
    pthread_mutex_unlock(&link->lock);
}

void link_remove_poller(struct task *task)
{
    struct link *link = task->rank->link;
    pthread_mutex_lock(&link->lock);
    struct task **place = &link->pollers;
    while (*place != task)
        place = &(*place)->next_poller;
    *place = task->next_poller;
    pthread_mutex_unlock(&link->lock);
}

void link_wake_pollers(struct link *link)
{
    pthread_mutex_lock(&link->lock);
    wake_pollers(link);
    pthread_mutex_unlock(&link->lock);
}
