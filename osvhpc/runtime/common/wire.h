/* What a rank and its stand-in say to each other. osvhpc/job/wire.py is the other half,
 * and docs/protocols.md the description. */
#pragma once

#include <stdint.h>

#define WIRE_MAX_DATA (256 * 1024) /* the most that one read or write carries */

/* Calls of our own. Numbers below these are Linux's x86-64 system calls. */
enum {
    CALL_EXIT = 1000, /* wait status, struct rank_usage; no reply */
    CALL_UNSERVED,    /* name of the call that ends the job; no reply */
    CALL_CANCEL,      /* tag of a blocked call to interrupt; no reply */
    CALL_CLOSE,       /* descriptor; no reply if the tag is 0 */
    CALL_WATCH,       /* descriptor, poll events to report from now on */
    CALL_LOAD,        /* descriptor, buffer, size, offset: pread without trailing zeros */
    CALL_INTERFACES,  /* descriptor, buffer, size: SIOCGIFCONF */
    CALL_FORK,        /* forks the stand-in; gives the new one's pid, and its port as output */
    CALL_READ_WINDOW, /* descriptor, place in the window, size, offset or -1 */
    CALL_WRITE_WINDOW,
    CALL_REPEAT,      /* tag of a call whose reply must come down the line after all; no reply */
    CALL_FLUSH,       /* descriptor: closes a copy of it, which is when NFS reports a failed write */
    CALL_STAT_NAMES,  /* folder, names each ended by a NUL, buffer: an lstat for each, or zeros */
};

enum {
    CALL_BLOCKS = 1, /* may wait for long, so must not hold up the rank's other threads */
    CALL_OPENS = 2,  /* gives a descriptor, whose struct stat opens the reply's data */
    CALL_BOXED = 4,  /* the rank is watching its box */
};

/* Followed by the input of each argument. An argument with input or output is a buffer. */
struct wire_call {
    uint32_t tag; /* 0 asks for no reply */
    uint16_t number;
    uint8_t flags;
    uint8_t trimmed; /* 1 + the argument whose output is only as long as the result */
    uint64_t value[6];
    uint32_t input[6], output[6];
};

enum {
    MESSAGE_REPLY,  /* tag, result; the output of each argument follows */
    MESSAGE_READY,  /* descriptor, poll events + 65536 times a number that grows with each change */
    MESSAGE_SIGNAL, /* a struct signalfd_siginfo follows */
};

struct wire_message {
    uint32_t kind, size;
    int64_t subject, value;
};

/* A port's place in the window. The tag is written last. With no messages, the line will have them. */
struct wire_box {
    uint32_t tag, size;
    char messages[16384 - 8];
};
