/* Each process in a guest has a proxy, which is a fork of its parent's. So the host's kernel gives
 * it a pid, and what a child inherits: descriptors, the working folder, the umask and the limits. */
#include <sys/socket.h>
#include <sys/wait.h>

#include "saving.h"

uint32_t own_channel;
static int switch_control = -1;

/* Gives a proxy's end of a new socket, whose other end the switch then has as CHANNEL. */
static int open_channel(int control, uint32_t channel)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
        return -1;
    bool sent = descriptor_send(control, channel, ends[1]);
    close(ends[1]);
    if (!sent)
        close(ends[0]);
    return sent ? ends[0] : -1;
}

/* The switch must be no child of the rank's, so a short-lived process stands between them. */
static bool detach_switch(int control)
{
    sigset_t child_ended;
    int status = 0;
    pid_t between = fork();
    if (!between) {
        setsid(); /* launchers signal a rank's whole process group */
        pid_t pid = fork();
        if (!pid)
            switch_run(guest_socket, control, connection_unread());
        _exit(pid < 0);
    }
    if (between < 0)
        return false;
    waitpid(between, &status, 0);
    sigemptyset(&child_ended);
    sigaddset(&child_ended, SIGCHLD);
    sigtimedwait(&child_ended, NULL, &(struct timespec){0});
    return !status;
}

/* Until a rank forks, its proxy has the guest's socket to itself. From then on it is channel 0. */
static bool start_switch(void)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends))
        return false;
    int own = open_channel(ends[0], 0);
    bool started = own >= 0 && detach_switch(ends[1]);
    close(ends[1]);
    if (started) {
        switch_control = descriptor_set_aside(ends[0]);
        connection_start(own);
    } else {
        close(ends[0]);
        close(own);
    }
    return started;
}

bool proxy_has_switch(void)
{
    return switch_control >= 0;
}

bool proxy_start_switch(void)
{
    pthread_mutex_lock(&lock);
    bool started = start_switch();
    pthread_mutex_unlock(&lock);
    return started;
}

long proxy_fork(struct call *call)
{
    if (!call->arg[0] || call->arg[0] > UINT32_MAX)
        return -EINVAL;
    pthread_mutex_lock(&lock);
    int socket = switch_control >= 0 || start_switch() ? open_channel(switch_control, call->arg[0]) : -1;
    signal(SIGCHLD, SIG_IGN); /* the guest keeps its processes' statuses itself, so the kernel may reap them */
    pid_t pid = socket < 0 ? -1 : fork();
    pthread_mutex_unlock(&lock);
    if (pid) {
        close(socket);
        return pid < 0 ? -EAGAIN : pid;
    }
    own_channel = call->arg[0];
    agent_forget();
    workers_forget();
    watches_forget();
    attempts_forget();
    connection_drop_rings(false);
    connection_start(socket);
    serve_start();
    return 0;
}
