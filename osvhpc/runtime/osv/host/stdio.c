/* OSv has one console, and exit() powers it off with no status. For `osvhpc run`, the standard
 * streams are pipes, and they and the status travel in frames over a serial port. */
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "init/boot_script.h"
#include "compat/kernel.h"
#include "host/virtio_serial.h"
#include "wire.h"

static unsigned stream_port; /* 0 if the console has the streams */
static int pipes[3], status_pipe[2];
static pthread_mutex_t send_lock = PTHREAD_MUTEX_INITIALIZER, lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t arrived = PTHREAD_COND_INITIALIZER;
static struct buffer received;

static void send_frame(uint32_t kind, const void *data, uint32_t size)
{
    struct buffer message = {0};
    buffer_add(&message, &(struct stream_frame){kind, size}, sizeof(struct stream_frame));
    buffer_add(&message, data, size);
    pthread_mutex_lock(&send_lock);
    port_write(stream_port, message.data, message.size);
    pthread_mutex_unlock(&send_lock);
    buffer_free(&message);
}

static void on_data(void *unused, const void *data, size_t size)
{
    (void)unused;
    pthread_mutex_lock(&lock);
    buffer_add(&received, data, size);
    pthread_cond_broadcast(&arrived);
    pthread_mutex_unlock(&lock);
}

/* Takes the first frame of a KIND, so that input which nobody reads holds up no signal. */
static struct buffer take_frame(uint32_t kind)
{
    struct buffer content = {0};
    struct stream_frame frame;
    pthread_mutex_lock(&lock);
    for (size_t at = 0; !content.data;) {
        size_t end = at + sizeof frame;
        if (end > received.size || (memcpy(&frame, received.data + at, sizeof frame), end += frame.size) > received.size) {
            pthread_cond_wait(&arrived, &lock);
            at = 0;
        } else if (frame.kind == kind) {
            buffer_add(&content, received.data + end - frame.size, frame.size);
            memmove(received.data + at, received.data + end, received.size - end);
            received.size -= end - at;
        } else {
            at = end;
        }
    }
    pthread_mutex_unlock(&lock);
    return content;
}

static void *feed_input(void *unused)
{
    for (bool more = true; more;) {
        send_frame(FRAME_INPUT, NULL, 0);
        struct buffer data = take_frame(FRAME_INPUT);
        more = data.size;
        for (ssize_t done = 0, part; more && done < (ssize_t)data.size; done += part)
            more = (part = write(pipes[0], data.data + done, data.size - done)) > 0;
        buffer_free(&data);
    }
    close(pipes[0]);
    return unused;
}

static void *take_signals(void *unused)
{
    for (;;) {
        struct buffer data = take_frame(FRAME_SIGNAL);
        if (!commands_signal(*data.data))
            guest_end(128 + *data.data);
        buffer_free(&data);
    }
    return unused;
}

static void *drain_output(void *unused)
{
    struct pollfd sources[] = {{status_pipe[0], POLLIN, 0}, {pipes[1], POLLIN, 0}, {pipes[2], POLLIN, 0}};
    char block[32768]; /* more than a pipe holds, so one read after the status is enough */
    for (bool last = false; !last;) {
        if (poll(sources, COUNT(sources), -1) > 0 && (last = sources[0].revents))
            poll(sources, COUNT(sources), 0);
        for (int fd = 1; fd <= 2; fd++) {
            ssize_t size = sources[fd].revents ? read(pipes[fd], block, sizeof block) : -1;
            if (size > 0)
                send_frame(fd, block, size);
            else if (sources[fd].revents)
                sources[fd].fd = -1;
        }
    }
    send_frame(FRAME_STATUS, block, read(status_pipe[0], block, 1));
    return unused;
}

bool streams_start(unsigned port)
{
    if (stream_port || !port_open(port, on_data, NULL) || !port_await_host(port) || pipe(status_pipe))
        return false;
    stream_port = port;
    for (int fd = 0, ends[2]; fd < 3; fd++) {
        if (pipe(ends))
            die("cannot make a pipe");
        pipes[fd] = ends[!fd];
        dup2(ends[!!fd], fd);
        close(ends[!!fd]);
    }
    start_thread(feed_input, NULL, -1);
    start_thread(take_signals, NULL, -1);
    start_thread(drain_output, NULL, -1);
    return true;
}

void guest_end(int status)
{
    fflush(stdout);
    if (!stream_port && status)
        dprintf(2, "osvhpc: exit status %d\n", status & 0xff);
    if (!stream_port || write(status_pipe[1], &(uint8_t){status}, 1) != 1) {
        usleep(20000); /* lets the console print its last lines */
        kernel_power_off();
    }
    for (;;)
        sleep(3600);
}

/* Programs for OSv's loader find these before the kernel's. */
#pragma GCC visibility push(default)
void exit(int status)
{
    fflush(NULL);
    guest_end(status);
}

void _exit(int status) { guest_end(status); }
void _Exit(int status) { guest_end(status); }
