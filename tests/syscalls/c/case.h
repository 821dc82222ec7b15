/* A case prints what it finds, and every guest must print what bare metal does:
 *
 *     CASE(closing_twice_fails)
 *     {
 *         int fd = creat("f", 0644);
 *         TRY(close(fd)), TRY(close(fd));
 *     }
 *
 * All cases run in turn in one process, in an empty folder. After each, main.c resets the signal
 * handlers and the mask, and the case undoes whatever else it changed. Print nothing that depends
 * on addresses, ids or the machine's speed. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SHOW(value) printf("%s = %ld\n", #value, (long)(value))
#define TRY(call) printf("%s: %s\n", #call, (long)(call) < 0 ? strerror(errno) : "done")
/* Must also hold on bare metal. */
#define CHECK(condition) printf("%s: %s\n", (condition) ? "so" : "NOT SO", #condition)

#define MILLISECOND 1000000L

void add_case(const char *file, const char *name, void (*run)(void));
#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(__FILE__, #name, name); } \
    static void name(void)

long nanoseconds_on(clockid_t clock);
sigset_t *only(int number); /* valid until the next call */
/* Counts the signal in signals_caught, and notes the details of the last one. */
void catch_signal(int number);
extern volatile sig_atomic_t signals_caught, catching_thread;
extern siginfo_t last_caught;
int own_tid(void);
