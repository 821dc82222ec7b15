/* The proxy makes a guest's system calls on the host. docs/protocols.md describes what it hears
 * and says. It trusts nothing that the guest sends.
 *
 * The main thread reads all calls and makes those that cannot wait. Workers make the others. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include "signature.h"
#include "syscall_numbers.h"
#include "util.h"
#include "wire.h"

/* A call of the guest's, in the proxy's own memory. */
struct call {
    struct wire_call wire;
    char *buffer[6]; /* NULL for a number. Zeros follow the input, and at least one */
    uint32_t size[6];
    uint64_t arg[6]; /* as the kernel takes them, once call_check has passed */
    struct signature signature;
    long (*handler)(struct call *call);
    struct stat opened;
    long done; /* bytes of a write that an attempt has made */

    /* workers.c */
    struct call *next;
    pthread_t thread;
    atomic_bool cancelled;
};

/* main.c */
extern const char *program_name;

/* calls.c */
/* The size of a call with its input, or 0 if it is larger than the protocol allows. */
size_t call_size(const struct wire_call *wire);
struct call *call_copy(const struct wire_call *wire, const char *input); /* free() it */
long call_check(struct call *call);
long call_make(struct call *call);
/* NULL if the guest may not make this call. */
const struct signature *signature_of(unsigned number);

/* own_calls.c: the calls that abi/syscall.tbl does not describe. Without a handler, one is made as
 * the system call of its number. */
struct own_call {
    unsigned number;
    struct signature signature;
    long (*handler)(struct call *call);
};
const struct own_call *own_call_find(unsigned number);

/* commands.c: completes the signature of a call whose arguments depend on its command. */
long command_check(struct call *call);

/* mapped_files.c */
long mapped_load(struct call *call);
long mapped_store(struct call *call);
long mapped_write_changes(struct call *call);

/* syscall.c: every system call that is made for the guest. A failure is a negative errno. */
long host_syscall(long number, const uint64_t arg[6]);
#define SYSCALL(number, ...) host_syscall(number, (uint64_t[6]){__VA_ARGS__})

/* changes.c */
enum change_kind { CHANGE_WRITE, CHANGE_TRUNCATE, CHANGE_CREATE, CHANGE_REMOVE, CHANGE_RENAME, CHANGE_ATTRIBUTES };
struct change {
    enum change_kind kind;
    int fd;           /* the file itself, or else the folder that PATH starts from */
    const char *path; /* or NULL */
    bool follows;     /* a link at the end of PATH */
    int new_fd;       /* where a rename leads */
    const char *new_path;
    int64_t offset; /* of a write, or -1 for the descriptor's own; or the size after truncation */
    uint64_t size;  /* of a write; UINT64_MAX if all that follows may move */
};
/* If set, any thread calls it before it changes a file. An error fails the guest's call. */
extern long (*before_change)(const struct change *change);
long changes_announce(long number, const uint64_t arg[6]);

/* descriptors.c: the guest can name only the descriptors that it was given. */
void descriptors_inherit(void); /* gives it all that are open and not the proxy's own */
void descriptor_give(int fd);
bool descriptor_take(int fd); /* false if it was not the guest's */
bool descriptor_is_guests(int fd);
/* Gives an O_PATH descriptor for the same file, which the guest cannot close and replace. */
long descriptor_pin(int fd, int *status_flags);
int descriptor_next(int after); /* start with -1; -1 after the last */
/* Moves one of the proxy's own out of the way of the guest's numbers, and gives its new number. */
int descriptor_set_aside(int fd);
bool descriptor_send(int socket, uint32_t number, int fd); /* as one message, whose data is NUMBER */

/* connection.c: the records from and to the guest, by its serial port or through rings. */
extern int guest_socket; /* -1 once the guest has hung up */
void connection_start(int fd);
void connection_receive(void);
struct call *connection_next_call(void); /* NULL if none has arrived whole */
struct buffer *connection_unread(void);
/* Under the lock. True if the COUNT parts, which hold so many whole MESSAGES, went through the ring. */
bool connection_send(struct iovec *parts, int count, unsigned messages);
long connection_use_rings(struct call *call);
void connection_drop_rings(bool are_ours);
void connection_defer(uint32_t tag); /* the guest need not spin for this reply */
bool connection_has_rings(void);
bool connection_has_call(void);
/* While it is set, the guest does not wake the proxy. */
void connection_listen(bool listens);
/* Does so if the guest has stopped listening, and has left a message in the ring. */
void connection_wake_guest(bool before_sleep);

/* replies.c */
/* Guards sending, the watches, the guest's descriptors and the workers' calls. */
extern pthread_mutex_t lock;
void reply(const struct call *call, long result);
void send_signal(const void *info);
long watch_add(struct call *call);
void watch_remove(int fd);
void watches_forget(void);
void watches_report(void);
int64_t watches_as_calls(struct buffer *calls); /* gives the count of changes so far */
void watches_count_from(int64_t count);
/* Adds a struct pollfd for each watch, with the events that would be news to the guest. */
void watches_list(struct buffer *entries);

/* workers.c */
void worker_start(struct call *call); /* takes the call */
void workers_cancel(uint32_t tag);
bool workers_interrupt(void); /* true if it must be called again soon */
void workers_forget(void);
bool workers_pause(void); /* call it until it says that all have put their calls aside */
void workers_as_calls(struct buffer *calls);
void workers_go_on(void);

/* signals.c */
#define INTERRUPT SIGSTKFLT /* ends a call's wait. Linux never sends it on x86-64 */
extern int signal_descriptor;
extern _Thread_local volatile sig_atomic_t was_interrupted;
void signals_start(void);
void signals_block(bool interruptible); /* in this thread */
void signals_forward(void);
bool signals_had_sigterm(void);
void signals_stop_forwarding(void);
_Noreturn void die_by_signal(int number);

/* serve.c */
extern _Thread_local bool is_main_thread;
void serve_start(void);
void serve_wake(void); /* makes the main thread look at its watches again; safe in a handler */
_Noreturn void serve(void);

/* spin.c: when the proxy stays awake for the next call. */
void spin_start(pid_t launcher);
void spin_note_arrival(void);
void spin_note_call(void);
bool spin_for_call(void); /* for a few microseconds; false when it is time to sleep */
bool spin_must_poll(void);

/* attempt.c: makes a call that may wait, if it probably will not. False leaves the rest to a worker. */
bool attempt(struct call *call, long *result);
bool attempt_goes_on_with_streak(const struct call *call);
void attempts_end_streak(void); /* before anything that the timer must not interrupt */
void attempts_pause(void);
void attempts_forget(void);

/* confine.c */
void confine_proxy(void); /* before it has other threads */
_Noreturn void confine_and_run(char **words);

/* fork.c */
long proxy_fork(struct call *call); /* gives 0 in the new proxy */

/* switch.c: shares the guest's socket among a rank's proxies. CONTROL brings each one's channel. */
_Noreturn void switch_run(int port, int control, const struct buffer *unread);
void switch_start_at(uint64_t calling_channel, uint64_t answering_channel); /* for a restored guest */

/* messages.c: tuples of strings, bytes and 32-bit numbers, in version 2 of Python's marshal format. */
#define MOST_MESSAGE_DESCRIPTORS 16
struct item {
    char *text; /* NULL for a number */
    size_t size;
    long number;
};
struct message {
    struct item *items; /* the first names the message */
    size_t count;
    int fds[MOST_MESSAGE_DESCRIPTORS];
    size_t fd_count;
};
bool message_receive(int socket, struct message *message);
void message_free(struct message *message);
void message_start(struct buffer *message, const char *name, int further_items);
void message_add_number(struct buffer *message, int32_t number);
void message_add_bytes(struct buffer *message, const void *data, size_t size);
void message_send(int socket, struct buffer *message); /* and frees it */

/* agent.c: what a rank's first proxy does for its launcher and its agent. */
extern int agent_socket; /* -1 in a forked proxy and in a file proxy */
void agent_join(int socket, pid_t agent_child, pid_t launcher);
void agent_await_go(void);
bool agent_hear(void); /* handles one message; true for "go" */
void agent_report_signal(int number);
void agent_forget(void);
/* For poll. Gives -1 if the launcher is not watched, or only by the clock. */
int launcher_descriptor(int *timeout);
void launcher_check(void);
_Noreturn void proxy_end(int wait_status);
_Noreturn void proxy_end_rank(int wait_status, const void *usage, size_t size);
_Noreturn void proxy_fail(const char *hint, const char *format, ...) __attribute__((format(printf, 2, 3)));
const char *host_name(void);

/* options.c: "NAME=VALUE" words, from the command line and from the agent's "go". */
void option_add(const char *word);
const char *option(const char *name, size_t index); /* NULL if it was not given that often */
long option_number(const char *name, long otherwise);

/* shared.c: memory that the guest has too. */
void shared_map(int bounce_buffer_fd, int ram_fd); /* -1 for one that is not shared */
bool shared_has_ram(void);
void *shared_at(uint64_t place, uint64_t size); /* NULL if that is not all in it */
long shared_transfer(struct call *call);
long shared_transfer_ram(struct call *call);
