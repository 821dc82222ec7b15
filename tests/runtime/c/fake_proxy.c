/* A rank proxy in the rank's own process. It makes each call at once, and answers through the
 * serial port, in pieces of any size. */
#include <poll.h>
#include <sys/epoll.h>
#include <sys/signalfd.h>

#include "runtime.h"

int proxy_open_files;
static port_receiver *receiver;
static void *owner;
static struct buffer answer;
static struct { short wanted, reported; } watches[1024];
static int edges; /* an epoll */

bool port_open(unsigned number, port_receiver *its_receiver, void *its_owner)
{
    receiver = its_receiver;
    owner = its_owner;
    return number;
}

void port_close(unsigned number)
{
    (void)number;
}

static void add_message(uint32_t kind, int64_t subject, int64_t value, const void *data, size_t size)
{
    buffer_add(&answer, &(struct wire_message){kind, size, subject, value}, sizeof(struct wire_message));
    buffer_add(&answer, data, size);
}

static void send_answer(void)
{
    for (size_t at = 0, part; at < answer.size; at += part) {
        part = 1 + next_random(answer.size - at);
        receiver(owner, answer.data + at, part);
    }
    buffer_free(&answer);
}

void proxy_send_signal(int number)
{
    struct signalfd_siginfo info = {.ssi_signo = number, .ssi_code = SI_USER};
    add_message(MESSAGE_SIGNAL, 0, 0, &info, sizeof info);
    send_answer();
}

static short events_of(int fd, short wanted)
{
    struct pollfd entry = {fd, wanted, 0};
    poll(&entry, 1, 0);
    return entry.revents;
}

static void add_readiness(void)
{
    static int64_t changes;
    for (struct epoll_event edge; edges && epoll_wait(edges, &edge, 1, 0) > 0;)
        add_message(MESSAGE_READY, edge.data.fd, (watches[edge.data.fd].reported = edge.events) | READY_EDGE | ++changes << 16, NULL, 0);
    for (size_t fd = 0; fd < COUNT(watches); fd++) {
        short events = watches[fd].wanted ? events_of(fd, watches[fd].wanted) : watches[fd].reported;
        if (events != watches[fd].reported)
            add_message(MESSAGE_READY, fd, (watches[fd].reported = events) | ++changes << 16, NULL, 0);
    }
}

static long store(const uint64_t *arg)
{
    const struct store_run *run = (void *)arg[1], *end = run + arg[4];
    const char *data = (char *)arg[2];
    for (uint64_t offset = arg[3]; run < end; offset += run->size, data += run->size, run++)
        CHECK(pwrite(arg[0], data, run->size, offset += run->skip) == run->size);
    return 0;
}

static long perform(int number, const uint64_t *arg)
{
    if (number == CALL_STORE)
        return store(arg);
    if (number == CALL_FLUSH)
        return close(dup(arg[0]));
    if (number == CALL_WATCH) {
        watches[arg[0]].wanted = arg[1];
        watches[arg[0]].reported = -1;
        if (arg[1] & READY_EDGE)
            epoll_ctl(edges = edges ?: epoll_create1(0), EPOLL_CTL_ADD, arg[0],
                      &(struct epoll_event){(arg[1] & ~READY_EDGE) | EPOLLET, {.fd = arg[0]}});
        return 0;
    }
    if (number == CALL_CLOSE) {
        watches[arg[0]].wanted = 0;
        proxy_open_files--;
        CHECK(!close(arg[0]));
        return 0;
    }
    long result = syscall(number == CALL_LOAD ? SYS_pread64 : number, arg[0], arg[1], arg[2], arg[3], arg[4], arg[5]);
    if (number == SYS_pipe2 && !result)
        proxy_open_files += 2;
    return result < 0 ? -errno : result;
}

static void serve(const struct wire_call *call, const char *input)
{
    struct buffer output = {0};
    struct stat status;
    uint64_t arg[6];
    char *room[6] = {0};
    for (int i = 0; i < 6; input += call->input[i++]) {
        if (call->input[i] || call->output[i])
            room[i] = memcpy(allocate(GREATER(call->input[i], call->output[i])), input, call->input[i]);
        arg[i] = room[i] ? (uint64_t)room[i] : call->value[i];
    }
    long result = perform(call->number, arg);
    if (result >= 0 && call->flags & CALL_OPENS) {
        proxy_open_files++;
        CHECK(!fstat(result, &status));
        buffer_add(&output, &status, sizeof status);
    }
    for (int i = 0; i < 6; free(room[i++]))
        if (result >= 0)
            buffer_add(&output, room[i], call->trimmed == i + 1 ? LESSER(call->output[i], result) : call->output[i]);
    add_readiness();
    if (call->tag)
        add_message(MESSAGE_REPLY, call->tag, result, output.data, output.size);
    buffer_free(&output);
}

void port_write(unsigned number, const void *data, size_t size)
{
    struct wire_call call;
    size_t expected = sizeof call;
    (void)number;
    memcpy(&call, data, sizeof call);
    for (int i = 0; i < 6; i++)
        expected += call.input[i];
    CHECK(size == expected);
    if (call.number == SYS_read && call.flags & CALL_BLOCKS && !events_of(call.value[0], POLLIN))
        return; /* until it is cancelled */
    if (call.number == CALL_CANCEL)
        add_message(MESSAGE_REPLY, call.value[0], -EINTR, NULL, 0);
    else
        serve(&call, (const char *)data + sizeof call);
    send_answer();
}
