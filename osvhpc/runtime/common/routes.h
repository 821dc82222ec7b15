/* The REST routes, a table for each file. */
#pragma once

#include <stdatomic.h>

#include "http.h"
#include "wire.h"

extern const struct route debug_routes[], env_routes[], file_routes[], os_routes[], rank_routes[], own_routes[];
extern const struct route persistent_routes[]; /* only OSv has these */

#define RUNNING (-1)

/* What /ranks knows of a rank. It lasts until RANKS_REMEMBERED more have started after that one's end. */
#define RANKS_REMEMBERED 256
struct rank_record {
    struct rank_record *next;
    int pid;           /* the rank proxy's */
    atomic_int status; /* as wait gives it, or RUNNING */
    uint64_t expires;  /* at this count of started ranks; 0 until its end has been noticed */
    void *rank;
    char *label, *program; /* what the agent calls it */
    _Atomic uint64_t read_bytes, written_bytes; /* on regular files */
    _Atomic uint64_t received_bytes, sent_bytes; /* on sockets */
};

/* Shows a rank under /ranks, once it has started. */
void rank_list(struct rank_record *record, const char *label, const char *program);
struct rank_record *running_rank(uint64_t pid); /* or NULL */

/* One "fd" field of POST /ranks: a descriptor as the rank proxy inherited it. */
struct inherited {
    uint64_t number, flags, mode, device, inode;
};
bool parse_inherited(const char *text, struct inherited *descriptor);

/* Each kind of guest has these four. The first fills in RECORD's rank, or fails the response. */
void rank_launch(struct rank_record *record, const struct request *, struct response *);
void rank_signal(struct rank_record *record, int number);
struct rank_usage rank_usage(struct rank_record *record);
bool rank_forget(struct rank_record *record); /* frees its rank, unless something still needs that */
