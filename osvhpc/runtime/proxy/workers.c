/* Threads for the calls that may wait, so that these do not hold up the rank's other threads.
 * They never end: a child's PR_SET_PDEATHSIG would take that for its parent's death. */
#include "proxy.h"

#define STACK_SIZE (256 * 1024)
#define MOST_WORKERS 4096

static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER;
static struct call *calls; /* oldest first; one without a thread is still to be taken */
static unsigned call_count, worker_count;
static pthread_cond_t has_thawed = PTHREAD_COND_INITIALIZER;
static bool is_frozen;
static atomic_uint busy; /* the calls that are neither answered nor put aside */

static struct call *take_call(void)
{
    for (;; pthread_cond_wait(&has_work, &lock))
        for (struct call *call = calls; call; call = call->next)
            if (!call->thread) {
                call->thread = pthread_self();
                return call;
            }
}

static struct call **place_of(const struct call *call)
{
    struct call **place = &calls;
    while (*place != call)
        place = &(*place)->next;
    return place;
}

/* A write that is partly done could not be made again by another proxy, so it must finish. */
static void wait_while_frozen(const struct call *call)
{
    pthread_mutex_lock(&lock);
    busy--;
    while (is_frozen && !call->done && !call->cancelled)
        pthread_cond_wait(&has_thawed, &lock);
    busy++;
    pthread_mutex_unlock(&lock);
}

/* An interrupt may come late, and meet a call that it was not meant for. */
static long make(struct call *call)
{
    long result;
    do {
        wait_while_frozen(call);
        was_interrupted = false;
        result = call_make(call);
    } while (result == -EINTR && was_interrupted && !call->cancelled);
    return call->done ? call->done + GREATER(result, 0) : result;
}

static void *work(void *unused)
{
    signals_block(true);
    for (;;) {
        pthread_mutex_lock(&lock);
        struct call *call = take_call();
        pthread_mutex_unlock(&lock);
        long result = make(call);
        pthread_mutex_lock(&lock);
        *place_of(call) = call->next;
        call_count--;
        pthread_mutex_unlock(&lock);
        if (result == -EFBIG) /* its SIGXFSZ is pending in this thread */
            signals_forward();
        reply(call, result);
        free(call);
        busy--;
    }
    return unused;
}

static bool add_worker(void)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    bool started = worker_count < MOST_WORKERS && !pthread_create(&thread, &attributes, work, NULL);
    pthread_attr_destroy(&attributes);
    signals_block(false); /* glibc unblocks its own two when it starts the first thread */
    worker_count += started;
    return started;
}

void worker_start(struct call *call)
{
    pthread_mutex_lock(&lock);
    bool has_worker = call_count < worker_count || add_worker();
    if (has_worker) {
        *place_of(NULL) = call;
        call_count++;
        busy++;
    }
    pthread_mutex_unlock(&lock);
    if (has_worker) {
        pthread_cond_signal(&has_work);
    } else {
        reply(call, -ENOMEM);
        free(call);
    }
}

void workers_cancel(uint32_t tag)
{
    pthread_mutex_lock(&lock);
    for (struct call *call = calls; call; call = call->next)
        if (call->wire.tag == tag)
            call->cancelled = true;
    pthread_mutex_unlock(&lock);
}

/* A signal that comes just before a call is lost on it, so it must be repeated. */
bool workers_interrupt(void)
{
    bool any = false;
    pthread_mutex_lock(&lock);
    for (struct call *call = calls; call; call = call->next) {
        any |= call->cancelled;
        if (call->cancelled && call->thread)
            pthread_kill(call->thread, INTERRUPT);
    }
    pthread_mutex_unlock(&lock);
    return any;
}

bool workers_pause(void)
{
    pthread_mutex_lock(&lock);
    is_frozen = true;
    bool is_still = !busy;
    for (struct call *call = calls; call && !is_still; call = call->next)
        if (call->thread && (!call->done || call->cancelled))
            pthread_kill(call->thread, INTERRUPT);
    pthread_mutex_unlock(&lock);
    return is_still;
}

void workers_as_calls(struct buffer *to)
{
    for (struct call *call = calls; call; call = call->next) {
        buffer_add(to, &call->wire, sizeof call->wire);
        for (int i = 0; i < 6; i++)
            if (call->wire.input[i])
                buffer_add(to, call->buffer[i], call->wire.input[i]);
    }
}

void workers_go_on(void)
{
    pthread_mutex_lock(&lock);
    is_frozen = false;
    pthread_mutex_unlock(&lock);
    pthread_cond_broadcast(&has_thawed);
}

void workers_forget(void)
{
    for (struct call *call; (call = calls); free(call))
        calls = call->next;
    busy = call_count = worker_count = 0;
    has_work = has_thawed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}
