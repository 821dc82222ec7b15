/* A rank's line to its stand-in, which makes file and socket calls for it on the host. */
#pragma once

#include "rank.h"
#include "wire.h"

/* Where the proxy leaves a quick reply. With no messages here, they come by the serial port. */
struct mailbox {
    struct mailbox_head head;
    char messages[MAILBOX_SIZE - sizeof(struct mailbox_head)];
};

struct host_argument {
    uint64_t value;
    const void *input;
    void *output;
    uint32_t input_size, output_size;
    bool in_rank; /* the output is the rank's memory, which may go away during the call */
};

struct host_call {
    int number, flags;
    int trimmed; /* as in struct wire_call */
    struct host_argument arg[6];
    struct stat *opened; /* asks for CALL_OPENS */
};

#define VALUE(number) {.value = (uint64_t)(number)}
#define INPUT(from, size) {.input = (from), .input_size = (size)}
#define TEXT(string) INPUT(string, strlen(string) + 1)
#define OUTPUT(to, size) {.output = (to), .output_size = (size)}
#define HOST(task, call, ...) host_call(task, &(struct host_call){.number = call, .arg = {__VA_ARGS__}})

/* Port 0 gives a line with no stand-in at its end. */
struct link *link_open(struct rank *rank, unsigned port);
bool link_await_host(struct link *link);
void link_close(struct link *link);
bool link_broken(struct link *link);

long host_call(struct task *task, const struct host_call *call); /* or the guest's: see local.c */
long link_call(struct task *task, const struct host_call *call);
/* Sends a call that has no reply. */
void host_tell(struct link *link, const struct host_call *call);

bool link_take_signal(struct link *link, siginfo_t *info);
short link_events(struct link *link, int host, unsigned *changes);
void link_add_poller(struct task *task);
void link_remove_poller(struct task *task);
void link_wake_pollers(struct link *link);
