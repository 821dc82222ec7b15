/* The second back end behind host_call: calls that OSv's own libc serves, inside the guest. */
#pragma once

#include <net/if.h>
#include <netinet/in.h>
#include <sys/time.h>

#include "fs/file.h"
#include "host/connection.h"

/* In struct file's host field, LOCAL_BASE + N is OSv's descriptor N. */
#define LOCAL_BASE (1 << 24)
static inline bool is_local(int host) { return host >= LOCAL_BASE; }

/* Which of a rank's files and addresses are the guest's. It is NULL if they are all the host's. */
struct view {
    bool no_proxy; /* the guest serves all its calls */
    char *hostname;
    bool networked;
    uint32_t subnet, mask; /* in host order */
    /* With an image: the folders that are its own, and the host's folders inside those. */
    char **image_folders, **host_folders;
    char cwd[PATH_MAX];
    bool cwd_is_local;
    mode_t umask;
};

enum local_kind { LOCAL_FILE, LOCAL_PIPE, LOCAL_SOCKET, LOCAL_NETLINK };

struct local_file {
    int fd, flags;
    enum local_kind kind;
    mode_t type;
    struct rank *owner; /* NULL if several processes have had it since it was last waited for */
    int sharers;        /* the processes that have it, less one */
    char *path;
    struct image_file image;
    void *socket; /* the kernel's object */
    struct stream *stream; /* which may carry the socket's bytes in its place */
    struct buffer replies;
    short armed;
    bool registered, datagrams, listens;
};

/* A call whose buffers are the runtime's own, and whose paths are absolute. */
struct local_args {
    struct task *task;
    int number;
    bool blocks;
    uint64_t arg[6];
    const uint64_t *more; /* the arguments after the first path or descriptor */
    struct local_file *file;
    char *path[2];
};

struct local_call {
    int number;
    long (*serve)(struct local_args *);
};

static inline long checked(long result) { return result < 0 ? -errno : result; }

/* fs/local/dispatch.c */
long local_route(struct task *task, const struct host_call *call);
long local_perform(struct task *task, const struct host_call *call);

/* fs/local/table.c. Adding gives the value for struct file's host field, or an error. */
long local_add(struct rank *rank, int fd, enum local_kind kind, mode_t type, int flags);
struct local_file *local_find(int host);
void local_share(struct local_file *file);
long local_close(int host);
void local_wake(int fd); /* whoever waits for that descriptor of OSv's */
short local_events(struct task *task, struct local_file *file, short events);
long local_await(struct task *task, struct local_file *file, short events, int64_t deadline);

/* fs/local/paths.c. Gives 1 if PATH is the guest's and 0 if it is the host's. FULL is left empty
 * where the host can take PATH as it is. */
long local_locate(struct rank *rank, int folder, const char *path, char full[PATH_MAX]);
/* Held for each use of a path: OSv fails to follow a link that another thread is looking at. */
extern pthread_mutex_t local_path_lock;
char *local_real_path(const char *path, char real[PATH_MAX]);
void local_claim(const char *path);

/* fs/local/files.c, fs/local/streams.c, host/no_proxy.c */
extern const struct local_call local_file_calls[], local_stream_calls[], local_process_calls[];
void local_give_address(struct local_args *call, const struct sockaddr_in *address);
long local_status(struct local_file *file, struct stat *status);
const struct image_file *local_image(struct local_file *file, const struct stat *status);

/* compat/mtu.c */
void mtu_set(const char *interface, const char *address, const char *mask, unsigned long mtu);

/* net/netdev.c, net/netlink.c */
struct interface {
    char name[IFNAMSIZ];
    int index, flags, mtu;
    uint32_t address, mask; /* in network order */
    uint8_t mac[6];
};
#define MOST_INTERFACES 16
size_t interfaces_of(struct rank *rank, struct interface list[MOST_INTERFACES]);
bool interfaces_answer(unsigned code);
long interfaces_ioctl(struct task *task, unsigned code, uint64_t address);
long netlink_serve(struct local_args *call);

/* compat/overlay.c */
extern int boot_uid, boot_gid; /* the image's one user */
void overlay_start(void);
bool overlay_is_pristine(const struct stat *status); /* still as the disk has it */
