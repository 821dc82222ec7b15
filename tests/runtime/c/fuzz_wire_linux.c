/* The input is what a proxy says to a Linux guest that has made one call, with tag 1, before it
 * hangs up. The first byte says whether the result gives the output's size. */
#include <sys/socket.h>

#include "fuzz.h"

#define OUTPUT_SIZE 16

static int ends[2];
static const char *input;
static size_t input_size;
static void *(*reader)(void *);
static void *reader_argument;
static bool answering;

/* The reader runs once the call is sent, in the caller's thread, so each run goes the same way. */
void start_thread(void *(*body)(void *), void *argument, int cpu)
{
    (void)cpu;
    reader = body;
    reader_argument = argument;
}

int __wrap_pthread_cond_wait(pthread_cond_t *condition, pthread_mutex_t *lock)
{
    (void)condition;
    CHECK(!answering);
    answering = true;
    CHECK(write(ends[1], input, input_size) == (ssize_t)input_size && !shutdown(ends[1], SHUT_WR));
    pthread_mutex_unlock(lock);
    reader(reader_argument);
    return pthread_mutex_lock(lock);
}

static void take_signal(void *signals, int number, int code)
{
    if (code != SI_KERNEL || number != SIGKILL)
        buffer_print(signals, " signal %d", number);
}

void parse(const char *data, size_t size, struct buffer *description)
{
    char output[OUTPUT_SIZE] = "";
    struct buffer signals = {0};
    if (!size)
        return;
    input = data + 1;
    input_size = size - 1;
    answering = false;
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    struct connection *connection = connection_open(ends[0], take_signal, &signals);
    long result = HOST(connection, SYS_read, NUMBER(0), {.output = output, .size = sizeof output, .trimmed = *data & 1});
    buffer_print(description, "%ld [%.*s]%s", result, OUTPUT_SIZE, output, signals.data ?: "");
    buffer_free(&signals);
    close(ends[1]);
    free(connection);
}
