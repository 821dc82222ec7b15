/* The runtime of a Linux guest. A rank is a real process here, and the runtime carries its
 * streams, signals and status to its stand-in. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "routes.h"
#include "wire.h"

/* Ends the guest unless a system call succeeded. */
#define MUST(call) ((call) < 0 ? die("%s: %s", #call, strerror(errno)) : (void)0)

/* boot.c */
void boot_as_init(void);
void set_up(const struct request *request, struct response *response);

/* secret.c */
char *secret_read(void);

/* port.c */
int port_open(unsigned number); /* negative if there is none */
bool port_await_host(int port);
bool write_all(int fd, const void *data, size_t size);

/* link.c */
struct host_call {
    int number, flags;
    uint64_t value[6];
    const void *input; /* for the second argument */
    uint32_t input_size;
    void *output; /* for the argument after the input, or the second */
    uint32_t output_size;
    bool trimmed; /* the result says how much output there is */
};
#define HOST(link, call, ...) host_call(link, &(struct host_call){.number = call, __VA_ARGS__})

/* Called with each signal that the stand-in gets, and with SIGKILL once it is gone. */
typedef void signal_receiver(void *owner, int number, int code);
struct link *link_open(int port, signal_receiver *receiver, void *owner);
long host_call(struct link *link, const struct host_call *call); /* a negative errno on failure */
void host_tell(struct link *link, const struct host_call *call);
bool links_hold(void); /* until released, no call is under way; false if one will not end */
void links_release(void);

/* pump.c */
struct pumps {
    struct link *link;
    int ending; /* an eventfd, readable once the rank is over */
    pthread_rwlock_t writers;
    atomic_int error; /* the first that lost output */
};
/* Each takes over GUEST, and copies in a thread of its own until either side ends. */
void pump_to_host(struct pumps *pumps, int guest, int host);
void pump_to_guest(struct pumps *pumps, int guest, int host);
/* Returns once the host has all that the rank wrote. */
void pumps_drain(struct pumps *pumps);

/* streams.c */
struct stream_end {
    struct inherited host;
    int fd;        /* what the rank gets */
    bool reopened; /* the host's very file, and no pipe */
};
void streams_open(struct pumps *pumps, struct stream_end *ends, size_t count, uid_t owner);
void streams_release(struct stream_end *ends, size_t count);
void streams_finish(struct link *link, struct stream_end *ends, size_t count);

/* usage.c */
struct meter {
    pthread_mutex_t lock;
    struct rank_usage usage;
    struct connection *connections;
    bool ended;
};
void meter_init(struct meter *meter);
struct rank_usage meter_read(struct meter *meter, pid_t process);
int meter_wait(struct meter *meter, pid_t process); /* the status, once it stops or ends */

/* tunnel.c */
bool tunnel_open(struct pumps *pumps, const char *description);

/* unlinked.c */
extern const struct route unlinked_routes[];
void unlinked_start(void);
void unlinked_keep_in(const char *folder);
void unlinked_sweep(void);

/* spawn.c */
/* Starts the process that a request describes, in a group of its own. Negative on failure. */
pid_t spawn(const struct request *request, const struct stream_end *ends, size_t count);
