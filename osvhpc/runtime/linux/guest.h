/* The runtime of a Linux guest. A rank is a real process here, and the runtime carries its
 * streams, signals and status to its rank proxy on the host. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "routes.h"
#include "syscall_numbers.h"
#include "wire.h"

/* Ends the guest unless a system call succeeded. */
#define MUST(call) ((call) < 0 ? die("%s: %s", #call, strerror(errno)) : (void)0)

/* The host's headers may be older than the guest's kernel. */
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434
#endif
#ifndef SYS_pidfd_getfd
#define SYS_pidfd_getfd 438
#endif

/* init/main.c */
extern bool is_builtin; /* else the runtime is a service in a cloud image */

/* init/root.c */
extern bool has_node_shm; /* memory that it shares with the node's other guests */
void boot_before_fork(void);
void boot_as_init(void);
void tune(const char *path, const char *value); /* sets a kernel parameter, if it exists */
void set_up(const struct request *request, struct response *response);

/* fuse/server.c */
/* Mounts the host's root at WORKING, through the file proxy on PORT. It is mounted again at SOFTWARE,
 * with caching. */
void fuse_mount_host(int port, const char *working, const char *software);
/* Returns once the host has the mapped pages that the kernel has begun to write back by FUSE. */
void await_write_back(void);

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
/* Called with a descriptor's poll events whenever they change, once CALL_WATCH has asked for that. */
typedef void readiness_receiver(int fd, unsigned events);
void connection_watch(struct connection *connection, readiness_receiver *receiver);
/* FUNCTION is called by each thread that is about to sleep until its reply comes. */
void connection_before_sleep(struct connection *connection, void (*function)(void));
/* Offers RINGS, which are at PLACE in the bounce buffer, or with a TOKEN of 0 takes them back. Returns
 * once the proxy has answered. One that has other memory than the guest keeps to the port. */
struct rings;
void connection_use_rings(struct connection *connection, struct rings *rings, uint64_t place, uint64_t token);
void connection_release(struct connection *connection); /* it is freed once the proxy is gone too */
long host_call(struct connection *connection, const struct host_call *call); /* a negative errno on failure */
void host_tell(struct connection *connection, const struct host_call *call);
void host_cancel(struct connection *connection, struct cancellation *cancellation);
bool connections_hold(void); /* until released, no call is under way; false if one will not end */
void connections_release(void);

/* fuse/bounce_buffer.c */
void bounce_map(uint64_t physical); /* before the FUSE server starts */
void bounce_open(const struct request *request, struct response *response);
void bounce_shut(const struct request *request, struct response *response);

/* host/relay.c */
struct relays {
    struct connection *connection;
    int ending; /* an eventfd, readable once the rank is over */
    pthread_rwlock_t writers;
    atomic_int error; /* the first that lost output */
    atomic_int users;
};
struct relays *relays_open(struct connection *connection); /* the last release also releases CONNECTION */
struct relays *relays_hold(struct relays *relays);
void relays_release(struct relays *relays);
/* Each becomes the owner of the descriptor GUEST, and copies in a thread of its own until either side ends. */
void relay_to_host(struct relays *relays, int guest, int host);
void relay_to_guest(struct relays *relays, int guest, int host);
void relay_socket(struct relays *relays, int guest, int host); /* both ways; it closes HOST too */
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

/* sys/proc.c */
pid_t process_status(pid_t process, const char *field); /* such as "PPid"; 0 if the process is gone */
uint64_t oom_kill_count(void);
bool path_of(int fd, char path[PATH_MAX]);

/* sys/rank.c */
pid_t rank_process(struct rank_record *record);
struct relays *rank_relays_of(pid_t thread); /* held, for the rank that THREAD belongs to; or NULL */

/* sys/seccomp.c */
enum { FOR_SOCKETS = 1, FOR_9P = 2, FOR_SHM = 4 }; /* the first needs connect; the others, unlink and rmdir */
#define NOT_INTERCEPTED 0x6f737668 /* as the unused sixth argument, it takes unlinkat past the filter */
#define LEFT_TO_KERNEL 1           /* a handler's result, which is otherwise 0 or a negative errno */
struct intercepted {
    pid_t thread;
    int number;
    uint64_t arguments[6];
};
void intercept(unsigned wanted);
ssize_t caller_read(const struct intercepted *call, uint64_t address, void *to, size_t size);
int caller_descriptor(const struct intercepted *call, int fd); /* a copy of it */

/* host/sockets.c */
long host_connect(struct connection *connection, const struct sockaddr *address, socklen_t size);
long sockets_connect(const struct intercepted *call);

/* host/pmix_tunnel.c */
bool tunnel_open(struct relays *relays, const char *description);

/* fs/silly_rename.c */
long unlinked_remove(char *path, int flags);
void unlinked_keep_in(const char *folder);
void unlinked_sweep(void);
int unlinked_sweep_milliseconds(void); /* until the next is due, or -1 */
void unlinked_remove_all(void);

/* fs/shm.c */
#define HOST_SHM "/dev/.host-shm" /* where the built-in guest has the host's /dev/shm */
#define SHM_NOT_SAVED "files in /dev/shm could not be moved to the host's /dev/shm, which may be full"
/* These go around each rank, and around the commands before and after the ranks. */
void shm_begin(uid_t user, bool is_rank);
bool shm_end(bool is_rank);
long shm_remove(const char *path, int flags); /* for an intercepted unlink or rmdir */

/* sys/exec.c */
/* Starts the process that a request describes, in a group of its own. Negative on failure. */
pid_t spawn(const struct request *request, const struct stream_end *ends, size_t count);
