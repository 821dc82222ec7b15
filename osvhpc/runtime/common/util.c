/* Allocation, growable byte buffers and threads. */
#include "util.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define THREAD_STACK (128 * 1024)

void die(const char *format, ...)
{
    va_list arguments;
    char text[512];
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dprintf(2, "osvhpc runtime: %s\n", text);
    _exit(125);
}

void *resize(void *memory, size_t size)
{
    memory = realloc(memory, GREATER(size, 1));
    if (!memory)
        die("out of memory");
    return memory;
}

void *allocate(size_t size)
{
    return memset(resize(NULL, size), 0, size);
}

char *duplicate(const char *text)
{
    return strcpy(resize(NULL, strlen(text) + 1), text);
}

static char *extend(struct buffer *buffer, size_t size)
{
    if (buffer->size + size >= buffer->capacity) {
        buffer->capacity = GREATER(2 * buffer->capacity, buffer->size + size + 64);
        buffer->data = resize(buffer->data, buffer->capacity);
    }
    buffer->size += size;
    buffer->data[buffer->size] = 0;
    return buffer->data + buffer->size - size;
}

void buffer_add(struct buffer *buffer, const void *data, size_t size)
{
    char *room = extend(buffer, size);
    if (size)
        memcpy(room, data, size);
}

void buffer_print(struct buffer *buffer, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    int size = vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    va_start(arguments, format);
    vsnprintf(extend(buffer, size), size + 1, format, arguments);
    va_end(arguments);
}

void buffer_drop(struct buffer *buffer, size_t size)
{
    if (!size)
        return;
    buffer->size -= size;
    memmove(buffer->data, buffer->data + size, buffer->size + 1);
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

bool buffer_read_file(struct buffer *buffer, const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    char block[4096];
    ssize_t size;
    buffer_add(buffer, "", 0);
    while ((size = read(fd, block, sizeof block)) > 0)
        buffer_add(buffer, block, size);
    close(fd);
    return size == 0;
}

/* Not strtoul: new glibc headers rename it to a symbol that OSv lacks. */
const char *parse_number(const char *text, uint64_t *value)
{
    if (!text || *text < '0' || *text > '9')
        return NULL;
    for (*value = 0; *text >= '0' && *text <= '9'; text++)
        if (__builtin_mul_overflow(*value, 10, value) ||
            __builtin_add_overflow(*value, *text - '0', value))
            return NULL;
    return text;
}

const char *parse_numbers(const char *text, uint64_t *values, size_t count)
{
    while (count-- && (text = parse_number(text, values++)))
        text += *text == ' ';
    return text;
}

const char *parse_mask(const char *text, uint64_t *words, size_t count)
{
    if (!text || *text < '0' || *text > '9')
        return NULL;
    memset(words, 0, count * sizeof *words);
    for (; *text >= '0' && *text <= '9'; text++) {
        unsigned __int128 carry = *text - '0';
        for (size_t i = 0; i < count; i++, carry >>= 64)
            words[i] = carry += (unsigned __int128)words[i] * 10;
        if (carry)
            return NULL;
    }
    return text;
}

const char *after(const char *text, const char *prefix)
{
    size_t size = strlen(prefix);
    return strncmp(text, prefix, size) == 0 ? text + size : NULL;
}

const char *last_part(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

int shell_status(int wait_status)
{
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
}

void start_thread(void *(*body)(void *), void *argument, int cpu)
{
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, THREAD_STACK);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if (cpu >= 0) {
        cpu_set_t only = {0};
        CPU_SET(cpu, &only);
        pthread_attr_setaffinity_np(&attributes, sizeof only, &only);
    }
    int error = pthread_create(&thread, &attributes, body, argument);
    pthread_attr_destroy(&attributes);
    if (error)
        die("cannot start a thread: %s", strerror(error));
}

void run_once_only(struct once *once, void (*function)(void))
{
    if (once->done)
        return;
    pthread_mutex_lock(&once->lock);
    if (!once->done)
        function();
    once->done = true;
    pthread_mutex_unlock(&once->lock);
}
