/* A rank's lifecycle: its process, the signals that reach it, and the report of its end. */
#include <stdio.h>
#include <sys/wait.h>

#include "fs/node_shm.h"
#include "guest.h"

struct rank {
    struct rank_record *record;
    struct rank *next_running;
    struct relays *relays;
    struct meter meter;
    struct stream_end *ends;
    size_t end_count;
    bool launched;
    uint64_t ram_mib;
    pthread_mutex_t lock; /* guards the next two */
    pid_t process;        /* 0 until it starts, and negative once it has ended */
    uint64_t early_signals;
};

static pthread_mutex_t running_lock = PTHREAD_MUTEX_INITIALIZER;
static struct rank *running;

/* A descendant that has left the rank's process group is found by its parents. */
struct relays *rank_relays_of(pid_t thread)
{
    struct relays *found = NULL;
    pthread_mutex_lock(&running_lock);
    for (pid_t process = thread; !found && process > 1; process = process_status(process, "PPid")) {
        pid_t group = getpgid(process);
        for (struct rank *rank = running; !found && rank; rank = rank->next_running)
            if (rank->process == process || rank->process == group)
                found = relays_hold(rank->relays);
    }
    pthread_mutex_unlock(&running_lock);
    return found;
}

static void unlist(struct rank *rank)
{
    pthread_mutex_lock(&running_lock);
    struct rank **slot = &running;
    while (*slot != rank)
        slot = &(*slot)->next_running;
    *slot = rank->next_running;
    pthread_mutex_unlock(&running_lock);
}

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

pid_t rank_process(struct rank_record *record)
{
    return ((struct rank *)record->rank)->process;
}

struct rank_usage rank_usage(struct rank_record *record)
{
    struct rank *rank = record->rank;
    return meter_read(&rank->meter, rank->process);
}

bool rank_forget(struct rank_record *record)
{
    free(record->rank);
    return true;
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

/* Writes to the job's stderr. */
#define REPORT(rank, format, ...) do { \
        char text[256]; \
        int size = snprintf(text, sizeof text, "osvhpc: " format "\n", __VA_ARGS__); \
        HOST((rank)->relays->connection, SYS_write, NUMBER(STDERR_FILENO), INPUT(text, size), NUMBER(size)); \
    } while (0)

/* The kernel's victim may be any process, so the next rank to end reports it. */
static void report_lack_of_memory(struct rank *rank)
{
    static _Atomic uint64_t reported;
    uint64_t kills = oom_kill_count();
    if (atomic_exchange(&reported, kills) < kills)
        REPORT(rank, "the guest ran out of memory, and its kernel killed a process\n"
                     "osvhpc: give it more than %lu MiB with --vm ram=SIZE", rank->ram_mib);
}

/* Brings all that the rank wrote to the host. False if some of it is lost. */
static bool save_output(struct rank *rank)
{
    unlinked_sweep();
    await_write_back();
    bool shm_is_saved = shm_end(true);
    relays_drain(rank->relays);
    streams_finish(rank->relays->connection, rank->ends, rank->end_count);
    if (!shm_is_saved)
        REPORT(rank, "%s", SHM_NOT_SAVED);
    if (rank->relays->error)
        REPORT(rank, "the program's output could not be written: %s", strerror(rank->relays->error));
    return shm_is_saved && !rank->relays->error;
}

/* Only the rank's record, with its status and totals, outlasts it. */
static void release(struct rank *rank)
{
    if (rank->relays)
        relays_release(rank->relays);
    free(rank->ends);
}

static void *supervise(void *argument)
{
    struct rank *rank = argument;
    struct connection *connection = rank->relays->connection;
    int status;
    for (;;) {
        status = meter_wait(&rank->meter, rank->process);
        if (!WIFSTOPPED(status))
            break;
        HOST(connection, SYS_kill, NUMBER(rank->record->pid), NUMBER(SIGSTOP));
    }
    unlist(rank);
    set_process(rank, -1);
    if (!save_output(rank))
        status = status ?: 125 << 8;
    report_lack_of_memory(rank);
    rank->record->status = status;
    host_tell(connection, CALL(CALL_EXIT, NUMBER(status), INPUT(&rank->meter.usage, sizeof rank->meter.usage)));
    release(rank);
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
    while (*item && tunnel_open(rank->relays, *item))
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
    *rank = (struct rank){.record = record, .lock = PTHREAD_MUTEX_INITIALIZER};
    meter_init(&rank->meter);
    if (!http_number(request, "port", &number) || !http_number(request, "uid", &uid) ||
        !http_number(request, "launched", &launched) || !http_parameter(request, "arg") ||
        !read_descriptors(rank, request)) {
        release(rank);
        http_fail(response, 400, "a field is missing or out of range");
        return;
    }
    node_shm_offer(request);
    int port = port_open(number);
    if (port < 0 || !port_await_host(port)) {
        close(port);
        release(rank);
        http_fail(response, 409, "that port does not exist or is in use");
        return;
    }
    rank->launched = launched;
    http_number(request, "ram_mib", &rank->ram_mib);
    rank->relays = relays_open(connection_open(port, on_signal, rank));
    if (!open_tunnels(rank, request)) {
        relays_drain(rank->relays);
        release(rank);
        http_fail(response, 400, "cannot listen for the launcher's connections");
        return;
    }
    shm_begin(uid, true);
    streams_open(rank->relays, rank->ends, rank->end_count, uid);
    pthread_mutex_lock(&running_lock); /* the rank must be listed before its first intercepted call is served */
    pid_t process = spawn(request, rank->ends, rank->end_count);
    MUST(process);
    set_process(rank, process);
    rank->next_running = running;
    running = rank;
    pthread_mutex_unlock(&running_lock);
    streams_release(rank->ends, rank->end_count);
    start_thread(supervise, rank, -1);
}
