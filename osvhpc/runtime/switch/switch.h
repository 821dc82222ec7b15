/* A node's part of the job's Ethernet: a process of the user's, which its agent steers.
 *
 * It neither learns addresses nor floods. It holds nothing that a guest would miss: a frame may be
 * lost, and its sender then sends it again. So guests are saved and moved without its help.
 *
 * Nothing that a guest writes is trusted. Whatever steers a frame is copied out of shared memory
 * once and then checked, and the switch keeps its own copy of each index that it owns. */
#pragma once

#include <errno.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

#include "rings.h"

#define LARGEST_FRAME (sizeof(struct packet) + CHUNK_BYTES)
#define LENGTH_BYTES 4 /* on a byte stream each frame follows its big-endian length, as QEMU has it */
#define MOST_NUMBER 0x3fffff

/* The messages on the agent's socket. osvhpc/net/switch.py has them too. */
enum order {
    ADD_GUEST,  /* number, counter, generation, queues; the adapter, and any doorbell and rings */
    DROP_GUEST, /* number */
    ADD_TRUNK,  /* id, node; an authenticated connection to that node's switch */
    DROP_TRUNK, /* id */
    SET_ROUTE,  /* number, a trunk's id or 0 to forget the route */
};
enum event { STARTED, LOCATE /* number */, TRUNK_LOST /* id */ };
struct message {
    uint32_t kind, value[4];
};

/* A file that the agent maps too. */
#define MOST_COUNTERS 4096
struct counters {
    _Atomic uint64_t polling_threads, dropped_frames;
    struct traffic {
        _Atomic uint64_t received, sent;
    } guests[MOST_COUNTERS];
};

/* The head is the switch's own copy. The body may still be in a guest's memory, and is never read
 * except to pass it on. */
struct frame {
    struct {
        uint32_t unused, length;
        union {
            struct packet packet;
            uint8_t bytes[sizeof(struct packet)];
        };
    } head;
    size_t head_size;
    const void *body;
    size_t body_size;
};

/* Frames that wait, each with its length. */
struct backlog {
    struct waiting *first, *last;
    size_t bytes;
};

struct port;
struct port_kind {
    /* Forwards what has come, and says whether there was any. */
    bool (*receive)(struct port *port);
    /* Takes as much of a length and its frame as it can without waiting, and gives that amount. */
    size_t (*write)(struct port *port, const struct iovec parts[2]);
    /* Asks that the port be served once it has room, or stops asking. */
    void (*await_room)(struct port *port, bool wanted);
    void (*release)(struct port *port);
    bool is_polled; /* it can be served without a system call */
};

struct port {
    const struct port_kind *kind;
    struct port *next;
    struct guest *guest;   /* or else it is a trunk to another node: */
    uint32_t trunk, node;
    pthread_mutex_t receiving, sending;
    struct backlog backlog;
    atomic_bool has_backlog, hung_up, broken;
};

struct guest {
    uint32_t number;
    struct traffic *traffic;
    struct port *adapter, *queues[MOST_QUEUES];
    unsigned queue_count;
};

/* Bytes from a socket or a verbs trunk, until they make whole frames. */
struct reassembly {
    size_t size;
    char data[4 * LARGEST_FRAME];
};

/* main.c */
extern struct counters *counters;
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate(size_t size); /* zeroed */
bool tell_agent(enum event kind, uint32_t value);

/* ports.c. Ports and routes change only under the write lock, and frames move under the read lock. */
extern pthread_rwlock_t topology;
extern struct port *ports;
extern int epoll_fd;
void *port_create(const struct port_kind *kind, size_t size, struct guest *guest);
void port_destroy(struct port *port);
void port_watch(struct port *port, int fd);
void port_ask_for_room(int fd, bool wanted);
void port_unwatch(int fd);
struct port *port_of(int fd);
bool port_serve(struct port *port); /* true if it had work */
void port_send(struct port *port, struct frame *frame);
void port_break(struct port *port, int fd);
void backlog_keep(struct backlog *backlog, struct frame *frame);
void backlog_drain(struct backlog *backlog, struct port *to); /* NULL drops the frames */

/* routes.c. SOURCE is NULL for the switch's own frames. */
extern bool trunks_for_all; /* even frames between this node's guests take a trunk */
void forward(struct port *source, struct frame *frame);
void route_add_guest(struct guest *guest);
struct guest *route_drop_guest(uint32_t number);
void route_set(uint32_t number, struct port *trunk);
void route_drop_trunk(struct port *trunk);

/* sockets.c */
struct port *socket_port(int fd, struct guest *guest);
bool reassemble(struct port *port, struct reassembly *bytes); /* false if a length is impossible */

/* queues.c */
void queues_attach(struct guest *guest, int doorbell, int memory, uint32_t generation, unsigned count);
bool queue_is_ready(struct port *port);
/* Takes the acknowledgements that guests have left without ringing, as rings.h allows. True if there
 * is more of that to do. */
bool queues_serve_fed(void);

/* verbs.c */
void verbs_start(const char *device);
struct port *verbs_port(int fd);

/* pollers.c */
extern bool is_polling;
extern atomic_int guest_count;
void pollers_start(int least, int most, const int *cpus);
