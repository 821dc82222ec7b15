/* The runtime of a Linux guest. A rank is a real process here, and the runtime carries its
 * streams, signals and status to its rank proxy on the host. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "routes.h"
#include "syscall_numbers.h"
#include "wire.h"

/* Ends the guest unless a system call succeeded. */
#define MUST(call) ((call) < 0 ? die("%s: %s", #call, strerror(errno)) : (void)0)

/* init/root.c */
void boot_before_fork(void);
void boot_as_init(void);
void tune(const char *path, const char *value); /* sets a kernel parameter, if it exists */
void set_up(const struct request *request, struct response *response);

/* fuse/server.c */
/* Mounts the host's root twice, through the file proxy on PORT. Only the second mount caches. */
void fuse_mount_host(int port, const char *working, const char *software);

/* init/smbios.c */
char *secret_read(void);

/* host/virtio_serial.c */
int port_open(unsigned number); /* negative if there is none */
bool port_await_host(int port);
bool write_all(int fd, const void *data, size_t size);

/* host/connection.c */
struct host_argument {
    uint64_t value;
    const void *input;
    void *output; /* only one argument of a call may have this */
    uint32_t size;
    bool trimmed; /* the result says how much output there is */
};
#define NUMBER(number) {.value = (number)}
#define TEXT(text) {.input = (text), .size = strlen(text) + 1}
#define INPUT(data, bytes) {.input = (data), .size = (bytes)}
#define OUTPUT(data, bytes) {.output = (data), .size = (bytes)}
#define OUTPUT_UP_TO(data, bytes) {.output = (data), .size = (bytes), .trimmed = true}

/* Lets one thread interrupt a blocking call that another makes, or is about to make. */
struct cancellation {
    bool wanted;
    uint32_t tag;
};

struct host_call {
    int number, flags;
    struct host_argument arguments[6];
    struct stat *opened; /* with CALL_OPENS, and no other output */
    struct cancellation *cancellation;
};
#define CALL(call, ...) (&(struct host_call){.number = call, .arguments = {__VA_ARGS__}})
#define HOST(connection, call, ...) host_call(connection, CALL(call, __VA_ARGS__))

/* Called with each signal that the proxy gets, and with SIGKILL once it is gone. */
typedef void signal_receiver(void *owner, int number, int code);
struct connection *connection_open(int port, signal_receiver *receiver, void *owner);
long host_call(struct connection *connection, const struct host_call *call); /* a negative errno on failure */
void host_tell(struct connection *connection, const struct host_call *call);
void host_cancel(struct connection *connection, struct cancellation *cancellation);
bool connections_hold(void); /* until released, no call is under way; false if one will not end */
void connections_release(void);

/* host/relay.c */
struct relays {
    struct connection *connection;
    int ending; /* an eventfd, readable once the rank is over */
    pthread_rwlock_t writers;
    atomic_int error; /* the first that lost output */
};
/* Each becomes the owner of the descriptor GUEST, and copies in a thread of its own until either side ends. */
void relay_to_host(struct relays *relays, int guest, int host);
void relay_to_guest(struct relays *relays, int guest, int host);
/* Returns once the host has all that the rank wrote. */
void relays_drain(struct relays *relays);

/* host/stdio.c */
struct stream_end {
    struct inherited host;
    int fd;        /* what the rank gets */
    bool reopened; /* FD is the host's file itself, opened again in the guest, and not a pipe to it */
};
void streams_open(struct relays *relays, struct stream_end *ends, size_t count, uid_t owner);
void streams_release(struct stream_end *ends, size_t count);
void streams_finish(struct connection *connection, struct stream_end *ends, size_t count);

/* sys/rusage.c */
struct meter {
    pthread_mutex_t lock;
    struct rank_usage usage;
    struct tcp_socket *sockets;
    bool ended;
};
void meter_init(struct meter *meter);
struct rank_usage meter_read(struct meter *meter, pid_t process);
int meter_wait(struct meter *meter, pid_t process); /* the status, once it stops or ends */

/* host/pmix_tunnel.c */
bool tunnel_open(struct relays *relays, const char *description);

/* fs/silly_rename.c */
extern const struct route unlinked_routes[];
void unlinked_start(void);
void unlinked_keep_in(const char *folder);
void unlinked_sweep(void);

/* sys/exec.c */
/* Starts the process that a request describes, in a group of its own. Negative on failure. */
pid_t spawn(const struct request *request, const struct stream_end *ends, size_t count);
