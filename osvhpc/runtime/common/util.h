/* Allocation, growable byte buffers and threads, for every part of the runtime. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

/* Always NUL-ended once anything was added, so it can be used as a string. */
struct buffer {
    char *data;
    size_t size, capacity;
};

/* Prints to the console and ends the guest. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));

void *allocate(size_t size); /* zeroed */
void *resize(void *memory, size_t size);
char *duplicate(const char *text);

void buffer_add(struct buffer *buffer, const void *data, size_t size);
void buffer_print(struct buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
void buffer_drop(struct buffer *buffer, size_t size); /* from the front */
void buffer_free(struct buffer *buffer);
bool buffer_read_file(struct buffer *buffer, const char *path);

/* Returns the first character after the digits, or NULL if there are none. */
const char *parse_number(const char *text, uint64_t *value);
/* The same for COUNT numbers, each followed by a space or by the end. */
const char *parse_numbers(const char *text, uint64_t *values, size_t count);
/* The same for one number of up to COUNT times 64 bits. The lowest word comes first. */
const char *parse_mask(const char *text, uint64_t *words, size_t count);
/* Returns what follows PREFIX in TEXT, or NULL if TEXT starts otherwise. */
const char *after(const char *text, const char *prefix);
const char *last_part(const char *path); /* what follows its last slash, or all of it */

int shell_status(int wait_status);

/* Starts a detached thread, on one CPU or, with a negative CPU, on any. */
void start_thread(void *(*body)(void *), void *argument, int cpu);

/* In place of pthread_once, since OSv's wakes only every other thread that waits in it. */
struct once {
    pthread_mutex_t lock;
    _Atomic bool done;
};
#define ONCE_INITIALIZER {PTHREAD_MUTEX_INITIALIZER, false}
void run_once_only(struct once *once, void (*function)(void));
