/* The main thread's loop: calls come in; replies, readiness and signals go out. */
#include <sys/eventfd.h>

#include "root/root.h"
#include "saving.h"

#define RETRY_MILLISECONDS 10

enum { GUEST, SIGNALS, WAKE_UP, AGENT, LAUNCHER, FREEZE, FIRST_WATCH };

static int wake_up = -1;
_Thread_local bool is_main_thread;

void serve_start(void)
{
    is_main_thread = true;
    close(wake_up);
    if ((wake_up = descriptor_set_aside(eventfd(0, EFD_NONBLOCK))) < 0)
        proxy_fail("raise `ulimit -n`", "the proxy cannot start: %s", strerror(errno));
    signals_start();
}

void serve_wake(void)
{
    eventfd_write(wake_up, 1);
}

/* Opening a named pipe waits for its other end. */
static bool opens_named_pipe(const struct call *call)
{
    struct stat status;
    int flags = call->arg[2];
    return !(flags & (O_NONBLOCK | O_PATH | O_DIRECTORY)) && (~flags & (O_CREAT | O_EXCL)) &&
           !SYSCALL(SYS_newfstatat, call->arg[0], call->arg[1], (uint64_t)&status) && S_ISFIFO(status.st_mode);
}

static bool may_wait(const struct call *call)
{
    switch (call->wire.number) {
    case SYS_openat:
        return opens_named_pipe(call);
    case CALL_EXIT: case CALL_UNSERVED: case CALL_CLOSE: case CALL_KEEP: case CALL_WATCH: case CALL_FORK: case CALL_RINGS:
        return false; /* whatever the guest says, these are the main thread's */
    default:
        return call->wire.flags & CALL_BLOCKS && !(is_sandbox && sandbox_needs_main_thread(call));
    }
}

/* A signal that a call raises must reach the guest before the reply. Few ranks ask for signals about
 * their files, and the others are spared the look. */
static bool may_have_raised_signal(const struct call *call, long result)
{
    static bool wants_signals;
    int command = call->wire.number == SYS_fcntl ? (int)call->arg[1] : -1;
    wants_signals |= command == F_SETOWN || command == F_SETOWN_EX || command == F_NOTIFY || command == F_SETLEASE;
    return wants_signals || result == -EFBIG;
}

static void dispatch(struct call *call)
{
    if (!attempt_goes_on_with_streak(call))
        attempts_end_streak();
    long result = call_check(call);
    if (!result && !may_wait(call)) {
        result = call_make(call);
    } else if (!result && !attempt(call, &result)) {
        connection_defer(call->wire.tag);
        worker_start(call);
        return;
    }
    if (may_have_raised_signal(call, result)) {
        attempts_end_streak();
        signals_forward();
    }
    if (result || call->wire.number != CALL_FORK) /* a new proxy leaves the reply to its parent */
        reply(call, result);
    free(call);
}

static void handle_events(bool sleeps)
{
    static struct buffer list;
    int timeout = workers_interrupt() ? RETRY_MILLISECONDS : -1;
    struct pollfd own[FIRST_WATCH] = {
        [GUEST] = {guest_socket, POLLIN, 0}, [SIGNALS] = {signal_descriptor, POLLIN, 0},
        [WAKE_UP] = {wake_up, POLLIN, 0}, [AGENT] = {agent_socket, POLLIN, 0},
        [LAUNCHER] = {launcher_descriptor(&timeout), POLLIN, 0}, [FREEZE] = {freeze_socket, POLLIN, 0},
    };
    timeout = sleeps ? timeout : 0;
    list.size = 0;
    buffer_add(&list, own, sizeof own);
    watches_list(&list);
    struct pollfd *entries = (struct pollfd *)list.data;
    size_t count = list.size / sizeof *entries;
    int ready;
    /* Linux polls no more descriptors than may be open, and a rank can lower that limit. */
    while ((ready = poll(entries, count, timeout)) < 0 && errno == EINVAL && count)
        count--, timeout = timeout ? RETRY_MILLISECONDS : 0;

    if (ready > 0)
        attempts_end_streak();
    if (entries[WAKE_UP].revents)
        eventfd_read(wake_up, &(eventfd_t){0});
    if (entries[SIGNALS].revents || entries[WAKE_UP].revents)
        signals_forward();
    for (size_t i = FIRST_WATCH; i < count; i++) {
        if (entries[i].revents) {
            watches_report();
            break;
        }
    }
    if (entries[FREEZE].revents && !connection_has_rings()) /* the guest gives those up first */
        freeze();
    else if (entries[GUEST].revents)
        connection_receive();
    else if (entries[AGENT].revents)
        agent_hear();
    else if (entries[LAUNCHER].revents || entries[LAUNCHER].fd < 0)
        launcher_check();
}

static void sleep_until_event(void)
{
    connection_listen(false);
    if (connection_has_call())
        return;
    attempts_pause();
    connection_wake_guest(true);
    handle_events(true);
}

void serve(void)
{
    for (;;) {
        for (struct call *call; (call = connection_next_call());) {
            spin_note_arrival();
            dispatch(call);
            spin_note_call();
            if (spin_must_poll())
                handle_events(false);
        }
        /* If there is an agent, it will say what became of the guest. */
        if (guest_socket < 0 && agent_socket < 0)
            proxy_end(option("connection", 0) ? 0 : SIGKILL);
        if (!spin_for_call())
            sleep_until_event();
        else if (spin_must_poll())
            handle_events(false);
    }
}
