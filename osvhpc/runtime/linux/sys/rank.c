/* A rank's lifecycle: its process, the signals that reach it, and the report of its end. */
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/wait.h>

#include "guest.h"

struct rank {
    struct rank_record *record;
    struct relays relays;
    struct meter meter;
    struct stream_end *ends;
    size_t end_count;
    bool launched;
    pthread_mutex_t lock; /* guards the next two */
    pid_t process;        /* 0 until it starts, and negative once it has ended */
    uint64_t early_signals;
};

/* Launchers and terminals signal a whole process group; a plain kill means one process. */
static void on_signal(void *owner, int number, int code)
{
    struct rank *rank = owner;
    pthread_mutex_lock(&rank->lock);
    if (rank->process > 0)
        kill(rank->launched || code == SI_KERNEL ? -rank->process : rank->process, number);
    else
        rank->early_signals |= 1UL << (number - 1);
    pthread_mutex_unlock(&rank->lock);
}

void rank_signal(struct rank_record *record, int number)
{
    on_signal(record->rank, number, SI_USER);
}

struct rank_usage rank_usage(struct rank_record *record)
{
    struct rank *rank = record->rank;
    return meter_read(&rank->meter, rank->process);
}

static void set_process(struct rank *rank, pid_t process)
{
    pthread_mutex_lock(&rank->lock);
    rank->process = process;
    for (int number = 1; process > 0 && number <= 64; number++)
        if (rank->early_signals >> (number - 1) & 1)
            kill(process, number);
    pthread_mutex_unlock(&rank->lock);
}

static void report_lost_output(struct rank *rank)
{
    char text[256];
    int size = snprintf(text, sizeof text, "osvhpc: the program's output could not be written: %s\n",
                        strerror(rank->relays.error));
    HOST(rank->relays.connection, SYS_write, NUMBER(STDERR_FILENO), INPUT(text, size), NUMBER(size));
}

static void *supervise(void *argument)
{
    struct rank *rank = argument;
    struct connection *connection = rank->relays.connection;
    int status;
    for (;;) {
        status = meter_wait(&rank->meter, rank->process);
        if (!WIFSTOPPED(status))
            break;
        HOST(connection, SYS_kill, NUMBER(rank->record->pid), NUMBER(SIGSTOP));
    }
    set_process(rank, -1);
    unlinked_sweep();
    relays_drain(&rank->relays);
    streams_finish(connection, rank->ends, rank->end_count);
    if (rank->relays.error) {
        report_lost_output(rank);
        status = status ?: 125 << 8;
    }
    rank->record->status = status;
    host_tell(connection, CALL(CALL_EXIT, NUMBER(status), INPUT(&rank->meter.usage, sizeof rank->meter.usage)));
    return NULL;
}

static bool read_descriptors(struct rank *rank, const struct request *request)
{
    char **list = http_list(request, "fd");
    bool sound = true;
    rank->ends = allocate(request->parameter_count * sizeof *rank->ends);
    for (; sound && list[rank->end_count]; rank->end_count++)
        sound = parse_inherited(list[rank->end_count], &rank->ends[rank->end_count].host);
    http_free_list(list);
    return sound;
}

static bool open_tunnels(struct rank *rank, const struct request *request)
{
    char **list = http_list(request, "tunnel"), **item = list;
    while (*item && tunnel_open(&rank->relays, *item))
        item++;
    bool opened = !*item;
    http_free_list(list);
    return opened;
}

void rank_launch(struct rank_record *record, const struct request *request,
                 struct response *response)
{
    uint64_t number, uid, launched;
    struct rank *rank = record->rank = allocate(sizeof *rank);
    *rank = (struct rank){.record = record, .lock = PTHREAD_MUTEX_INITIALIZER,
                          .relays.writers = PTHREAD_RWLOCK_INITIALIZER};
    meter_init(&rank->meter);
    if (!http_number(request, "port", &number) || !http_number(request, "uid", &uid) ||
        !http_number(request, "launched", &launched) || !http_parameter(request, "arg") ||
        !read_descriptors(rank, request)) {
        http_fail(response, 400, "a field is missing or out of range");
        return;
    }
    int port = port_open(number);
    if (port < 0 || !port_await_host(port)) {
        http_fail(response, 409, "that port does not exist or is in use");
        return;
    }
    rank->launched = launched;
    MUST(rank->relays.ending = eventfd(0, EFD_CLOEXEC));
    rank->relays.connection = connection_open(port, on_signal, rank);
    if (!open_tunnels(rank, request)) {
        http_fail(response, 400, "cannot listen for the launcher's connections");
        return;
    }
    streams_open(&rank->relays, rank->ends, rank->end_count, uid);
    pid_t process = spawn(request, rank->ends, rank->end_count);
    MUST(process);
    streams_release(rank->ends, rank->end_count);
    set_process(rank, process);
    start_thread(supervise, rank, -1);
}
