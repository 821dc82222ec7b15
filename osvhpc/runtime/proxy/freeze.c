/* A proxy stands still while its job is saved, and hands all its state to the agent. A restore
 * freezes a new proxy before its first call, and gives it that state.
 *
 * The agent asks for a freeze with a message that nobody takes, so all of a rank's proxies see it.
 * Each then sends the agent a connection of its own, and obeys the orders that come on that. */
#include <sys/socket.h>
#include <sys/wait.h>

#include "saving.h"

#define LOOK_MILLISECONDS 5

int freeze_socket = -1;

void freeze_start(int socket, int transcript)
{
    freeze_socket = descriptor_set_aside(socket);
    transcript_start(transcript);
}

int freeze_report(int channel, bool has_switch)
{
    int ends[2];
    char asked;
    struct buffer message;
    ssize_t size = recv(freeze_socket, &asked, 1, MSG_PEEK | MSG_DONTWAIT);
    if (!size) { /* the agent is gone */
        close(freeze_socket);
        freeze_socket = -1;
    }
    if (size <= 0 || socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
        return -1;
    descriptor_send(freeze_socket, 0, ends[1]);
    close(ends[1]);
    message_start(&message, "here", 3);
    message_add_number(&message, channel);
    message_add_number(&message, getpid());
    message_add_number(&message, has_switch);
    message_send(ends[0], &message);
    return descriptor_set_aside(ends[0]);
}

static bool is_readable(int fd)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, 0) > 0;
}

/* What it has yet to do is told as calls, which a new proxy makes before any other. The guest's
 * descriptors follow the message, each with its number. */
static long dump(int agent, const struct message *order)
{
    struct buffer calls = {0}, message;
    int count = 0;
    char cwd[PATH_MAX] = "";
    (void)order;
    SYSCALL(SYS_getcwd, (uint64_t)cwd, sizeof cwd);
    while (is_readable(guest_socket))
        connection_receive();
    int64_t changes = watches_as_calls(&calls);
    workers_as_calls(&calls);
    buffer_add(&calls, connection_unread()->data ?: "", connection_unread()->size);
    for (int fd = -1; (fd = descriptor_next(fd)) >= 0;)
        count++;
    message_start(&message, "state", 5);
    message_add_bytes(&message, calls.data ?: "", calls.size);
    message_add_bytes(&message, &changes, sizeof changes);
    message_add_number(&message, launcher_socket);
    message_add_bytes(&message, cwd, strlen(cwd));
    message_add_number(&message, count);
    message_send(agent, &message);
    buffer_free(&calls);
    for (int fd = -1; (fd = descriptor_next(fd)) >= 0;)
        descriptor_send(agent, fd, fd);
    return 0;
}

static long load(int agent, const struct message *order)
{
    int64_t changes;
    (void)agent;
    for (int fd = -1; (fd = descriptor_next(fd)) >= 0;) {
        descriptor_take(fd);
        close(fd);
    }
    buffer_add(connection_unread(), order->items[1].text, order->items[1].size);
    watches_count_from(*(int64_t *)memcpy(&changes, order->items[2].text, sizeof changes));
    launcher_socket = order->items[3].number;
    umask(order->items[4].number);
    aliases_of_files(order->items[5].text, order->items[5].size);
    aliases_of_processes(order->items[6].text, order->items[6].size);
    return SYSCALL(SYS_chdir, (uint64_t)order->items[7].text);
}

static long adopt_descriptor(int agent, const struct message *order)
{
    int number = order->items[1].number, fd = order->fds[0];
    (void)agent;
    if (!order->fd_count || (fd != number && (fcntl(number, F_GETFD) >= 0 || dup2(fd, number) < 0)))
        return -EMFILE;
    if (fd != number)
        close(fd);
    descriptor_give(number);
    return 0;
}

/* A POSIX lock belongs to a process, so the agent cannot take it. */
static long take_lock(int agent, const struct message *order)
{
    (void)agent;
    return fcntl(order->items[1].number, F_SETLK, order->items[2].text) ? -errno : 0;
}

static long make_switch(int agent, const struct message *order)
{
    (void)agent;
    switch_start_at(order->items[1].number, order->items[2].number);
    buffer_add(connection_unread(), order->items[3].text, order->items[3].size);
    return proxy_start_switch() ? 0 : -EAGAIN;
}

static long make_child(int agent, const struct message *order)
{
    (void)agent;
    long pid = proxy_fork(&(struct call){.arg = {order->items[1].number, true}});
    return LESSER(pid, 0);
}

static long use_journals(int agent, const struct message *order)
{
    (void)agent;
    journals_forget();
    for (size_t i = 2; i < order->count; i++)
        (i < 2 + (size_t)order->items[1].number ? journal_add : journal_leave_out)(order->items[i].text);
    return 0;
}

static long end(int agent, const struct message *order)
{
    (void)agent;
    proxy_end(W_EXITCODE(order->items[1].number, 0));
}

static const struct {
    const char *name;
    long (*handle)(int agent, const struct message *order);
} handlers[] = {
    {"dump", dump}, {"load", load}, {"descriptor", adopt_descriptor}, {"lock", take_lock},
    {"switch", make_switch}, {"child", make_child}, {"journals", use_journals}, {"end", end},
};

static void answer(int agent, long result)
{
    struct buffer message;
    message_start(&message, "done", 1);
    message_add_number(&message, -result);
    message_send(agent, &message);
}

/* False once the agent has closed the connection, and in a new child. */
static bool obey(int agent)
{
    struct message order;
    long result = -ENOSYS;
    uint32_t channel = own_channel;
    if (!message_receive(agent, &order))
        return false;
    for (size_t i = 0; i < COUNT(handlers); i++)
        if (!strcmp(order.items[0].text, handlers[i].name))
            result = handlers[i].handle(agent, &order);
    message_free(&order);
    if (channel == own_channel)
        answer(agent, result);
    return channel == own_channel;
}

/* It keeps reading, so that the guest is never stopped in the middle of a write. */
void freeze(void)
{
    int agent = freeze_report(own_channel, proxy_has_switch());
    for (bool is_still = false; agent >= 0;) {
        if (!is_still && (is_still = workers_pause()))
            answer(agent, 0);
        struct pollfd entries[] = {{guest_socket, POLLIN, 0}, {agent, POLLIN, 0}};
        if (!poll(entries, COUNT(entries), is_still ? 1000 : LOOK_MILLISECONDS) && !is_readable(freeze_socket))
            break; /* it reported too late, and nobody has heard it */
        if (entries[0].revents)
            connection_receive();
        if (entries[1].revents && !obey(agent))
            break;
    }
    close(agent);
    workers_go_on();
}
