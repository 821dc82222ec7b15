/* The threads that move frames. Without cores of its own, the switch has one, which sleeps until a
 * doorbell or a socket wakes it. With `iocm` it has one for each of its cores. Those poll, so that
 * guests need no doorbell, and only as many of them run as the load asks for. */
#include <sched.h>
#include <sys/epoll.h>
#include <time.h>

#include "switch.h"

#define PERIOD 20000000 /* nanoseconds between two looks at the load */
/* A thread is added when those that run are busier than the first share of their time, and is
 * parked when the others would be less busy than the second without it. */
#define BUSY_PERCENT 70
#define IDLE_PERCENT 40
#define NAP_MILLISECONDS 10

struct poller {
    OWN_LINE _Atomic uint64_t busy; /* nanoseconds in this period */
    int index, cpu;
};

bool is_polling;
atomic_int guest_count;
static struct poller *pollers;
static int least_running, most_running;
static atomic_int running;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t more_wanted = PTHREAD_COND_INITIALIZER;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000UL + time.tv_nsec;
}

/* Any thread serves a socket that is ready. The ports that are polled are dealt out in turn. */
static bool serve_ports(int index, int threads, int timeout)
{
    struct epoll_event events[64];
    int count = epoll_wait(epoll_fd, events, sizeof events / sizeof *events, timeout), turn = 0;
    bool worked = false;
    pthread_rwlock_rdlock(&topology);
    for (int i = 0; i < count; i++) {
        struct port *port = port_of(events[i].data.fd);
        if (port && events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))
            port->hung_up = true;
        worked |= port && port_serve(port);
    }
    for (struct port *port = is_polling ? ports : NULL; port; port = port->next)
        if (port->kind->is_polled && turn++ % threads == index)
            worked |= port_serve(port);
    pthread_rwlock_unlock(&topology);
    return worked;
}

static void set_running(int count)
{
    pthread_mutex_lock(&lock);
    counters->polling_threads = running = count;
    pthread_cond_broadcast(&more_wanted);
    pthread_mutex_unlock(&lock);
}

static void follow_load(uint64_t elapsed)
{
    uint64_t busy = 0;
    for (int i = 0; i < most_running; i++)
        busy += atomic_exchange(&pollers[i].busy, 0);
    int percent = 100 * busy / elapsed;
    if (running < most_running && percent > BUSY_PERCENT * running)
        set_running(running + 1);
    else if (running > least_running && percent < IDLE_PERCENT * (running - 1))
        set_running(running - 1);
}

static void park(struct poller *poller)
{
    pthread_mutex_lock(&lock);
    while (poller->index >= running)
        pthread_cond_wait(&more_wanted, &lock);
    pthread_mutex_unlock(&lock);
}

static void *poll_ports(void *argument)
{
    struct poller *poller = argument;
    cpu_set_t *own = CPU_ALLOC(poller->cpu + 1);
    size_t size = CPU_ALLOC_SIZE(poller->cpu + 1);
    CPU_ZERO_S(size, own);
    CPU_SET_S(poller->cpu, size, own);
    if (sched_setaffinity(0, size, own))
        die("cannot poll on CPU %d: %s", poller->cpu, strerror(errno));
    CPU_FREE(own);
    for (uint64_t looked = now();;) {
        if (poller->index >= running)
            park(poller);
        uint64_t began = now();
        int timeout = guest_count ? 0 : NAP_MILLISECONDS; /* a suspended job has no guest here */
        if (serve_ports(poller->index, running, timeout) && !timeout)
            poller->busy += now() - began;
        else
            sched_yield(); /* QEMU's I/O threads have these cores too */
        if (!poller->index && began - looked > PERIOD) {
            follow_load(began - looked);
            looked = began;
        }
    }
    return NULL;
}

static void *sleep_on_ports(void *unused)
{
    for (bool has_more = false;;) {
        serve_ports(0, 1, has_more ? 0 : -1);
        pthread_rwlock_rdlock(&topology);
        has_more = queues_serve_fed();
        pthread_rwlock_unlock(&topology);
    }
    return unused;
}

static void start_thread(void *(*body)(void *), void *argument)
{
    pthread_t thread;
    if ((errno = pthread_create(&thread, NULL, body, argument)))
        die("cannot start a thread: %s", strerror(errno));
}

void pollers_start(int least, int most, const int *cpus)
{
    if (!(is_polling = most)) {
        start_thread(sleep_on_ports, NULL);
        return;
    }
    if (!(pollers = aligned_alloc(_Alignof(struct poller), most * sizeof *pollers)))
        die("out of memory");
    least_running = least;
    most_running = most;
    set_running(least);
    for (int i = 0; i < most; i++)
        pollers[i] = (struct poller){.index = i, .cpu = cpus[i]};
    for (int i = 0; i < most; i++)
        start_thread(poll_ports, &pollers[i]);
}
