/* With `root=`, a guest's paths lead into a root file, into which some of the host's paths are
 * bound. That takes no mount and no user namespace: the proxy follows each path itself, and answers
 * for what is in the file. composer/roots/mounted.py follows the same rules for the planners.
 *
 * That alone is no boundary, since a link can change between its being followed here and the call
 * on the host. sandbox.c makes it one. */
#pragma once

#include "../proxy.h"

/* As composer/roots/root_file.py writes it. */
struct entry {
    uint64_t key_at, data_at, size;
    int64_t modified;
    uint32_t key_size, mode, inode, links;
};

/* root/calls.c. The first is for after the options have come, and opens the root when first asked. */
bool root_is_in_use(void);
long root_syscall(long number, const uint64_t arg[6]);
/* syscall.c: the call as the host takes it, with the host's paths. */
long kernel_syscall(long number, const uint64_t arg[6]);

/* root/file.c. Entries are known by their numbers, and paths hold no link. "" is the top. */
extern uint32_t entry_count;
extern int64_t root_stamp;
void root_file_open(const char *path);
const struct entry *entry_at(uint32_t number);
long entry_find(const char *path); /* or -ENOENT */
void entry_path(uint32_t number, char path[PATH_MAX]);
uint32_t entry_first_child(const char *folder);
/* The entry's name if it is in FOLDER, or else NULL. */
const char *entry_name_in(const char *folder, uint32_t number, size_t *size);
long entry_read(const struct entry *entry, void *to, uint64_t size, uint64_t offset);

/* root/tree.c: the root with its binds. A node is an entry, a bind, or a folder that leads to one. */
struct bind {
    char *path;
    const char *source; /* on the host; empty for the root's own files again; NULL for a folder that leads to a bind */
    bool is_writable;   /* only a sandbox asks */
};
extern struct bind *binds; /* node entry_count + N is binds[N] */
extern size_t bind_count;
#define ON_HOST (-1)
#define ABSENT (-2) /* from a folder of the root's */
struct place {
    long node;
    int folder; /* with PATH, what to give the host for a place ON_HOST */
    char path[PATH_MAX];
    int pinned; /* a descriptor that PATH starts from, or -1 */
};
#define DESCRIPTORS "/proc/self/fd"
void tree_start(void);
const struct bind *bind_with_source(const char *host_path); /* the innermost, or NULL */
long descriptor_path(int fd, char host_path[PATH_MAX]);
long path_in_root(char path[PATH_MAX]); /* from the host's path for it */
struct entry node_entry(long node);
void node_path(long node, char path[PATH_MAX]);
long node_at(const char *path, char host[PATH_MAX]);
enum last_link { STOPS, FOLLOWS, FOLLOWS_IF_SLASH };
long tree_resolve(int folder, const char *path, enum last_link last, struct place *place);
/* A link in a process's folder of /proc leads to a file itself, whatever its text is. This makes
 * TARGET, the text of a LINK on the host, a path in the root. False if only the host can follow it. */
bool tree_name_target(const char *link, char target[PATH_MAX]);
extern atomic_long working_node; /* ON_HOST if it is the proxy's own working folder */

/* root/sandbox.c */
extern bool is_sandbox;
void sandbox_start(void);
#define ANSWERED 1
long sandbox_check(long number, const uint64_t arg[6]); /* 0 if the call may be made */
/* Some calls are allowed for what a descriptor or the working folder is. If a worker made one, the
 * guest could put another file there between the check and the call. */
bool sandbox_needs_main_thread(const struct call *call);
/* Refuses a change to what is read-only, and makes the path one that no link can divert. MORE has
 * the call's arguments after the path. */
long sandbox_pin(struct place *place, long number, uint64_t *more, enum last_link last);

/* root/handles.c: open nodes. */
long handle_open(long node, int flags);
long handle_node(int fd); /* ON_HOST if it is no handle */
long handle_node_of_link(const char *target); /* from what /proc/self/fd says of it */
long handle_fill(int fd, long node);
long handle_read(int fd, long node, void *to, uint64_t size, int64_t offset); /* -1: its own offset */
long handle_seek(int fd, long node, int64_t offset, int whence);
long handle_list(int fd, long node, char *to, size_t size, bool is_64);
