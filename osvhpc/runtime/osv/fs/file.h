/* A rank's descriptors. Nearly all refer to a descriptor of its rank proxy on the host. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "sys/rank.h"

enum file_kind { FILE_HOST, FILE_EVENTFD, FILE_EPOLL, FILE_OBJECT };

/* What a FILE_OBJECT does. Only read is required. */
struct file_operations {
    long (*read)(struct task *task, struct file *file, struct buffer *to, size_t most); /* gives 0 or an error */
    short (*events)(struct task *task, struct file *file);
    void (*hold)(struct file *file); /* for a copy of the struct file, which has the same object */
    void (*release)(struct rank *rank, struct file *file);
    long (*write)(struct task *task, struct file *file, const char *data, size_t size); /* gives 0 or an error */
    long (*ioctl)(struct task *task, struct file *file, unsigned code, uint64_t argument);
};

struct file {
    enum file_kind kind;
    int references;
    int flags;        /* access mode and O_NONBLOCK */
    unsigned changes; /* for edge-triggered epoll; see changes_of there */

    int host;
    struct stat status; /* as it was opened */
    bool locked;
    struct writer *writer; /* if it keeps the file from being run */
    short watched;      /* poll events that the proxy reports */
    const struct image_file *image; /* a copy of the content on the guest's disk */
    off_t image_offset;
    int lists_pid;      /* it is this process's /proc/PID/fd, and the offset is the next to list */
    bool lists_threads; /* /proc/PID/task instead */
    int maps_pid;       /* it is this process's /proc/PID/maps */

    int socket_type;       /* of an AF_INET socket that may yet move between host and guest */
    struct buffer options; /* what setsockopt has told it */

    struct counter { atomic_int references; _Atomic uint64_t value; atomic_uint reads, writes; } *counter;
    bool semaphore;

    struct interest *interests;
    struct file *next_epoll;

    const struct file_operations *operations;
    void *object;

    struct file *copy; /* during a fork, the child's */
};

/* The open files that a fork has copied so far. */
struct inheritance {
    struct rank *child;
    struct buffer originals;
};

struct descriptor {
    struct file *file;
    bool close_on_exec;
};

struct image_file {
    uint64_t inode, size, modified, changed;
    const char *path;
    struct memory_object *content; /* of a file in the library cache */
    int fd;                        /* of any other */
    const char *root;              /* where its disk is mounted */
    const struct rofs *disk;
    struct image_file *_Atomic next;
};

/* fs/fdtable.c */
struct file *file_create(enum file_kind kind, int flags);
struct file *file_from_host(int host, int flags, const struct stat *status);
struct file *file_peek(struct rank *rank, int fd); /* good until the task sleeps */
struct file *file_get(struct task *task, int fd);  /* good until the call returns */
long file_drop(struct task *task, struct file *file);
bool file_can_wait(const struct file *file);
bool file_blocks(const struct file *file);
/* The ioctls that change a descriptor: FIONBIO, FIOCLEX and FIONCLEX. */
long descriptor_control(struct task *task, struct file *file, const uint64_t *arg);
/* Both take over the caller's reference. */
long descriptor_add(struct task *task, struct file *file, unsigned lowest, bool close_on_exec);
void descriptor_set(struct rank *rank, unsigned fd, struct file *file, bool close_on_exec);
void descriptors_forget(struct task *task);

/* fs/inherit.c */
struct file *file_inherit(struct inheritance *files, struct file *file); /* gives a reference to the copy */
void descriptors_inherit(struct inheritance *files, struct rank *parent);
void inheritance_end(struct inheritance *files, struct task *parent);

/* host/forward.c */
void forward_subjects(int number, unsigned *descriptors, unsigned *paths); /* adds bits */
long forward(struct task *task, int number, const uint64_t *arg);

/* fs/open.c */
long file_open(struct task *task, int host_folder, const char *path, int flags, int mode,
               struct file **file);
/* The first line of a file, such as a setting of the host's kernel, or "". */
void file_read_line(struct task *task, const char *path, char *to, size_t size);

/* fs/text_busy.c */
void writer_add(struct rank *rank, struct file *file);
void writer_remove(struct writer *writer);
bool has_writer(const struct file *file);
void running_set(struct rank *rank, const struct stat *status); /* once it has its program's path */
bool is_running(const struct stat *status);
bool may_be_running(const char *path); /* going by its last part */

/* fs/proc_maps.c */
long maps_query(struct task *task, int pid, uint64_t address); /* PROCMAP_QUERY */

/* fs/sync.c */
long file_allocate(struct task *task, struct file *file, int mode, uint64_t offset, uint64_t size);
long file_lock(struct task *task, struct file *file, int command, uint64_t address);

/* fs/read_write.c */
#define AT_POSITION (-1L) /* as an offset */
long file_transfer(struct task *task, struct file *file, char *data, size_t size, long offset, bool out);
void file_count(struct rank *rank, const struct file *file, long bytes, bool out);
long file_read_at(struct task *task, struct file *file, void *to, size_t size, uint64_t offset);
/* Copies between DATA and the rank's struct iovec array, past its first SKIP bytes. */
long vector_copy(struct task *task, uint64_t vector, uint64_t count, size_t skip, char *data,
                 size_t size, bool from_rank);
long vector_size(struct task *task, uint64_t vector, uint64_t count);

/* fs/namei.c, fs/proc.c */
const char *path_under_proc(struct rank *rank, const char *path);
long path_for_host(struct task *task, char path[PATH_MAX]);
bool proc_content(struct task *task, const char *path, struct buffer *content);
long proc_open_to_write(struct task *task, const char *path, int flags, struct file **file); /* one with content */
void proc_note_file(struct task *task, const char *path, struct file *file);
long proc_list(struct task *task, struct file *folder, uint64_t to, size_t size);

/* fs/aio.c */
void aio_forget(struct rank *rank);

/* fs/library_cache.c */
void image_start(void);
void image_add(const char *root);
const struct image_file *image_find(const struct stat *status);

/* fs/stat_cache.c. A cached library is opened on the host only once a call needs it there. */
#define NOT_OPENED (-2)
struct request;
struct response;
void stat_cache_receive(const struct request *request, struct response *response);
const struct stat_cache *stat_cache_latest(void);
const struct stat *stat_cache_status(struct rank *rank, const char *path);
bool stat_cache_absent(struct rank *rank, const char *path); /* for libraries only */
long file_reach_host(struct task *task, struct file *file);

/* host/bounce_buffer.c */
void bounce_generation(uint64_t physical); /* maps it, and opens it */
void bounce_open(const struct request *request, struct response *response);
void bounce_shut(const struct request *request, struct response *response);
/* False if the data must go by the serial port. Otherwise SIZE is cut to what was tried. */
bool bounce_exchange(struct task *task, struct file *file, char *data, size_t *size, long offset,
                     bool out, long *result);

/* fs/eventfd.c */
long eventfd_transfer(struct task *task, struct file *file, void *data, size_t size, bool out);

/* fs/object.c, fs/signalfd.c */
struct file *file_for_object(const struct file_operations *operations, void *object, int flags);
long object_read(struct task *task, struct file *file, char *to, size_t size, bool in_rank);
long object_write(struct task *task, struct file *file, const char *from, size_t size);
void signalfd_wake(struct rank *rank); /* a signal has been queued */

/* fs/select.c, fs/epoll.c */
/* Calls SCAN until it gives other than 0, a signal comes, or the deadline passes. */
long poll_until(struct task *task, long (*scan)(struct task *, void *), void *state, int64_t deadline);
int64_t poll_deadline(int milliseconds);
bool poll_watch(struct task *task, struct file *file, short events); /* true if it slept */
short poll_events(struct task *task, struct file *file, short events);
bool epoll_ready(struct task *task, struct file *epoll);
void epolls_inherit(struct rank *child, struct rank *parent); /* after its descriptors */
void epolls_watch(struct task *task); /* has a new proxy report what they wait for */
void epoll_forget(struct rank *rank, struct file *file);
