/* A rank's connection to its rank proxy, which makes file and socket calls for it on the host. */
#pragma once

#include "sys/rank.h"
#include "wire.h"

struct host_argument {
    uint64_t value;
    const void *input;
    void *output;
    uint32_t input_size, output_size;
    bool in_rank; /* input and output are the rank's memory, which may go away during the call */
};

struct host_call {
    int number, flags;
    int trimmed; /* as in struct wire_call */
    struct host_argument arg[6];
    struct stat *opened; /* asks for CALL_OPENS */
    bool unpins;         /* the proxy uses the rank's memory, which is pinned until it has answered */
};

#define VALUE(number) {.value = (uint64_t)(number)}
#define INPUT(from, size) {.input = (from), .input_size = (size)}
#define TEXT(string) INPUT(string, strlen(string) + 1)
#define OUTPUT(to, size) {.output = (to), .output_size = (size)}
#define HOST(task, call, ...) host_call(task, &(struct host_call){.number = call, .arg = {__VA_ARGS__}})

/* Port 0 is for a rank that has no proxy. */
struct connection *connection_open(struct rank *rank, unsigned port);
/* Forks PARENT's proxy for CHILD, and sets CHILD's connection. Gives the new proxy's pid, or 0 if
 * PARENT has no proxy. It has the same descriptors, but watches none. Nobody need wait for it. */
long connection_fork(struct task *parent, struct rank *child);
bool connection_await_host(struct connection *connection);
void connection_close(struct connection *connection);
bool connection_has_proxy(struct connection *connection);
bool connection_broken(struct connection *connection);

/* Goes to the proxy, unless fs/local/dispatch.c finds that the call is about the guest's own files. */
long host_call(struct task *task, const struct host_call *call);
long connection_call(struct task *task, const struct host_call *call);
/* Sends a call that has no reply. */
void host_tell(struct connection *connection, const struct host_call *call);

/* For a rank with no proxy, in host/no_proxy.c. The wait gives the status as a shell would. */
void no_proxy_report(struct rank *rank, const struct host_call *call);
int no_proxy_wait(struct rank *rank);

bool connection_take_signal(struct connection *connection, siginfo_t *info);
short connection_events(struct connection *connection, int host, unsigned *edges);
void connection_add_poller(struct task *task);
void connection_remove_poller(struct task *task);
void connection_wake_pollers(struct connection *connection);
