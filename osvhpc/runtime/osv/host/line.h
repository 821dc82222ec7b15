/* What the files of a connection share. A line is a serial port to the host. It
 * carries a connection for a rank, and one for each process that descends from it.
 *
 * Locks are taken in this order: the rank's, the connection's SENDING, a line's, the connection's LOCK. */
#pragma once

#include "host/connection.h"
#include "ring.h"

struct connection {
    struct rank *rank;
    struct line *line; /* NULL for a rank that has no proxy */
    uint32_t channel;
    struct connection *next_on_line, *next_with_rings;
    uint32_t last_tag; /* under the rank's lock */

    pthread_mutex_t sending;
    uint32_t sent_by_port;
    unsigned generation; /* of the bounce buffer, when it last asked for rings */

    pthread_mutex_t lock; /* the interrupt thread takes this one, and never the rank's */
    struct rings *rings;  /* these two change under both locks */
    uint64_t token;
    atomic_bool attached; /* the proxy has shown that it has the same memory, and not yet let go */
    bool broken;
    struct pending *pending;
    struct task *pollers;
    struct buffer signals;
    struct readiness *ready;
    size_t ready_count;
};

/* line.c */
bool line_open(struct connection *first, unsigned port);
void line_join(struct connection *parent, struct connection *child);
void line_leave(struct connection *connection);
bool line_await_host(struct connection *connection);
void line_send(struct connection *connection, const void *data, size_t size);
bool message_is_well_formed(const struct wire_message *message);

/* connection.c. The first two are called in the interrupt thread, and the first takes the data. */
void connection_deliver(struct connection *connection, const struct wire_message *message, struct buffer *data);
void connection_break(struct connection *connection);
/* Gives the proxy RINGS, or with NULL takes them from it. The caller holds SENDING. */
void connection_offer_rings(struct connection *connection, struct rings *rings, uint64_t token);

/* events.c. The caller holds the connection's lock. */
void connection_note_ready(struct connection *connection, size_t host, short events);

/* bounce_buffer.c */
void bounce_attach(struct connection *connection); /* if it has not tried since the buffer was opened */
void bounce_release(struct connection *connection);
bool bounce_is_open(void);
uint64_t bounce_place(const struct rings *rings);

/* direct.c: as bounce_exchange, for a proxy that has mapped the guest's RAM. */
bool direct_exchange(struct task *task, struct file *file, uint64_t address, size_t *size, long offset, bool out,
                     long *result);
