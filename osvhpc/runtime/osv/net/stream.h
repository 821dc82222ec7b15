/* A TCP connection between two OSv guests of a job, carried without OSv's network stack.
 *
 * The rank still has a socket of OSv's, which holds its port and its options. If the other end has
 * no rings, or no such listener, that socket connects by real TCP instead.
 *
 * Packets can be lost, when a guest is saved or moved. As in TCP, bytes are kept until they are
 * acknowledged, and are sent only while the receiver has room. Unlike TCP there are no checksums and
 * no congestion control, since the switch's trunks have both. */
#pragma once

#include <netinet/in.h>

#include "sys/rank.h"

struct stream;
struct file;
struct local_args;
struct local_file;

/* Bytes that are sent and not yet acknowledged, or received and not yet read. */
struct segment_of_stream {
    struct segment_of_stream *next;
    uint32_t sequence, size; /* no bytes: the end of the stream */
    int chunk;               /* or -1 if the bytes follow this record */
    bool is_followed;        /* by more of the same write */
    char *data;
};

/* Where a read puts its bytes. When ROOM is used up, MORE may give more; it must not sleep. */
struct sink {
    char *at;
    size_t room;
    bool (*more)(struct sink *sink);
    struct rank *rank;
    const struct iovec *part, *last_part;
    size_t given; /* of that part */
};

/* net/queue.c. NUMBER is the guest's. */
void queues_attach(uint64_t physical, uint32_t number);

/* net/stream.c. FD is the socket of OSv's. The first two give NULL if the guest has no rings. */
struct stream *stream_listen(struct rank *rank, int fd, uint16_t port);
struct stream *stream_connect(struct rank *rank, int fd, uint16_t port, const struct sockaddr_in *peer);
struct stream *stream_accept(struct stream *listener);
void stream_give(struct stream *stream, int fd); /* for one that was accepted */
void stream_close(struct stream *stream);
/* False for a listener, and for a stream that has given way to TCP. */
bool stream_is_carried(const struct stream *stream);
bool stream_is_opening(const struct stream *stream);
/* IS_CARRIED is as above, at the time of the answer. */
short stream_events(struct stream *stream, short events, bool will_sleep, bool *is_carried);
int stream_take_error(struct stream *stream);
struct sockaddr_in stream_address(const struct stream *stream, bool of_peer);
long stream_shut(struct stream *stream, int how);
long stream_read(struct stream *stream, struct sink *sink, bool peek);
size_t stream_unread(struct stream *stream);
/* Writing has two steps, so that the caller fills the segment with no lock held. It may be given
 * fewer bytes than it asks for, and must then ask again until it has all or an error. */
long stream_reserve(struct stream *stream, size_t size, struct segment_of_stream **segment);
void stream_commit(struct stream *stream, struct segment_of_stream *segment, bool is_filled);

/* net/stream_socket.c */
void stream_socket_listen(struct local_args *call);
/* These three give false if the call is for OSv's socket. */
bool stream_socket_connect(struct local_args *call, long *result);
bool stream_socket_accept(struct local_args *call, int flags, struct sockaddr_in *peer, long *result);
bool stream_socket_call(struct local_args *call, long *result);
long stream_socket_move(struct stream *stream, char *data, size_t size, int flags, bool out);
/* Copies straight between a stream that does not block and the rank's memory, which is SIZE bytes
 * at ADDRESS or, if IS_VECTOR, SIZE struct iovec there. False if FILE is no such stream. */
bool stream_shortcut(struct task *task, struct file *file, uint64_t address, uint64_t size, bool is_vector,
                     bool out, long *result);
