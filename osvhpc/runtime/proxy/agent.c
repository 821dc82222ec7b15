/* A rank's first proxy is what the launcher takes for the rank. It lives no longer than the
 * launcher and the node's agent, shows the agent's notices, and ends as the rank ended. */
#include <stdarg.h>
#include <stdio.h>
#include <sys/wait.h>

#include "saving.h"

#define OUR_FAILURE W_EXITCODE(125, 0)
#define SPREAD_MICROSECONDS 100000 /* for a signal to reach all of a job's processes */
#define LOOK_MILLISECONDS 200      /* at the launcher, where the kernel has no pidfd */

int agent_socket = -1;
static pid_t agent_child, launcher;
static int launcher_fd = -1;
static int rank_status; /* a failure in cleaning up must not hide the rank's own */

const char *host_name(void)
{
    static char name[HOST_NAME_MAX + 1];
    gethostname(name, sizeof name - 1);
    return name;
}

void proxy_end(int status)
{
    status = rank_status ?: status;
    if (agent_child) {
        signal(SIGCHLD, SIG_DFL);
        close(agent_socket);
        waitpid(agent_child, NULL, 0); /* adds its CPU time, and QEMU's, to that of our children */
    }
    if (status & 0x7f)
        die_by_signal(status & 0x7f);
    _exit(WEXITSTATUS(status));
}

void proxy_fail(const char *hint, const char *format, ...)
{
    va_list arguments;
    char cause[PATH_MAX + 512];
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    dprintf(STDERR_FILENO, "osvhpc: %s\nosvhpc: %s\n", cause, hint);
    proxy_end(OUR_FAILURE);
}

/* The node's last rank waits here until the guest is gone, so that nothing outlives the job. */
void proxy_end_rank(int status, const void *usage, size_t size)
{
    struct buffer message;
    rank_status = status;
    if (agent_socket >= 0) {
        message_start(&message, "ended", 2);
        message_add_number(&message, shell_status(status));
        message_add_bytes(&message, usage, size);
        message_send(agent_socket, &message);
        signals_stop_forwarding();
        agent_await_go();
    }
    proxy_end(status);
}

void agent_report_signal(int number)
{
    struct buffer message;
    if (agent_socket < 0)
        return;
    message_start(&message, "signal", 1);
    message_add_number(&message, number);
    message_send(agent_socket, &message);
}

static void on_notice(const struct message *message)
{
    dprintf(STDERR_FILENO, "%s", message->items[1].text);
}

static void on_fail(const struct message *message)
{
    on_notice(message);
    proxy_end(W_EXITCODE(message->items[2].number, 0));
}

static void on_killed(const struct message *message)
{
    on_notice(message);
    proxy_end(message->items[2].number);
}

/* The first brings options, the guest's socket and perhaps its bounce buffer and its RAM. */
static void on_go(const struct message *message)
{
    for (size_t i = 1; i < message->count; i++)
        option_add(message->items[i].text);
    if (message->fd_count > 0)
        connection_start(message->fds[0]);
    if (message->fd_count > 1)
        shared_map(message->fds[1], message->fd_count > 2 ? message->fds[2] : -1);
}

static void on_freezer(const struct message *message)
{
    if (message->fd_count == 2)
        freeze_start(message->fds[0], message->fds[1]);
}

static const struct {
    const char *name;
    void (*handle)(const struct message *message);
} handlers[] = {
    {"notice", on_notice},
    {"fail", on_fail},
    {"killed", on_killed},
    {"freezer", on_freezer},
    {"go", on_go},
};

bool agent_hear(void)
{
    struct message message;
    if (!message_receive(agent_socket, &message))
        proxy_fail("if nobody killed it, `osvhpc doctor` may show why",
                   "the agent on %s ended, and the guest with it", host_name());
    for (size_t i = 0; i < COUNT(handlers); i++)
        if (!strcmp(message.items[0].text, handlers[i].name))
            handlers[i].handle(&message);
    bool is_go = !strcmp(message.items[0].text, "go");
    message_free(&message);
    return is_go;
}

static bool launcher_is_gone(void)
{
    return launcher && getppid() != launcher;
}

int launcher_descriptor(int *timeout)
{
    if (launcher && launcher_fd < 0 && *timeout < 0)
        *timeout = LOOK_MILLISECONDS;
    return launcher_fd;
}

static void forget_launcher(void)
{
    close(launcher_fd);
    launcher_fd = -1;
    launcher = 0;
}

/* A launcher that is killed takes its ranks along. But a SIGTERM to the whole job kills a wrapper
 * shell at once, and the rank must still get to handle its own, which may come a moment later. */
void launcher_check(void)
{
    if (!launcher_is_gone())
        return;
    if (!signals_had_sigterm())
        usleep(SPREAD_MICROSECONDS);
    if (!signals_had_sigterm())
        proxy_end(SIGKILL);
    forget_launcher();
}

void agent_await_go(void)
{
    for (;;) {
        int timeout = -1;
        struct pollfd entries[] = {{agent_socket, POLLIN, 0}, {launcher_descriptor(&timeout), POLLIN, 0}};
        poll(entries, COUNT(entries), timeout);
        if (entries[0].revents && agent_hear())
            return;
        if (!entries[0].revents && launcher_is_gone())
            proxy_end(SIGKILL);
    }
}

void agent_join(int socket, pid_t its_pid, pid_t parent)
{
    agent_socket = descriptor_set_aside(socket);
    agent_child = its_pid;
    if ((launcher = parent))
        launcher_fd = descriptor_set_aside(syscall(SYS_pidfd_open, launcher, 0));
}

void agent_forget(void)
{
    close(agent_socket);
    agent_socket = -1;
    agent_child = 0;
    forget_launcher();
}
