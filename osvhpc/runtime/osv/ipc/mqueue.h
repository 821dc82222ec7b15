/* A POSIX message queue. Functions that take no task expect ipc_lock. */
#pragma once

#include "fs/file.h"
#include "ipc/ipc.h"

#define COOKIE_SIZE 32

/* What mq_notify asked for. With no pid, nobody has asked. */
struct mqueue_notice {
    int pid, how, signal;
    union sigval value;
    struct notify_socket *socket; /* for SIGEV_THREAD */
    char cookie[COOKIE_SIZE];
};

struct mqueue {
    struct mqueue *next;
    char name[NAME_MAX + 1];
    mode_t mode;
    int references; /* its name is one */
    long count, capacity, receivers;
    size_t largest;
    unsigned changes;
    struct mqueue_message *messages; /* in the order of their delivery */
    struct mqueue_notice notice;
};

/* ipc/mqueue.c */
struct mqueue *mqueue_of(const struct file *file); /* or NULL; it needs no lock */
void mqueue_add_poller(struct rank *rank);
void mqueue_wake_pollers(void);

/* ipc/mq_notify.c */
void mqueue_cancel_notice(struct rank *rank, struct mqueue *queue);
/* A message has come. Pass the result to mqueue_signal. */
struct mqueue_notice mqueue_take_notice(struct mqueue *queue);
void mqueue_signal(struct task *sender, const struct mqueue_notice *notice);
