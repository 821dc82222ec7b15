/* The types of a call's arguments, as abi/syscall.tbl gives them. A guest packs a call by its
 * signature, and the proxy checks it by the same. */
#pragma once

#include <stdint.h>

enum argument_kind {
    NUMBER,
    DESCRIPTOR,
    PATH,
    STRING,
    READS,       /* the call reads SIZE bytes */
    WRITES,      /* it writes them */
    UPDATES,     /* it does both */
    READS_SIZED, /* it reads as many bytes as argument SIZE says */
    FILLS,       /* it writes at most that many, and its result says how many */
    ADDRESS,     /* it writes at most as many as argument SIZE points to */
};

struct argument {
    uint8_t kind;
    uint16_t size; /* in bytes, or the index of the argument that gives the size */
};

enum traits {
    FORWARDED = 1,
    WAITS = 2,     /* if its descriptor blocks */
    OPENS = 4,     /* the result is a new descriptor */
    OPENS_TWO = 8, /* as pipe does, in its output */
    ALWAYS_WAITS = 16,
};

struct signature {
    uint8_t traits;
    struct argument arg[6];
    uint8_t open_flags; /* 1 + the argument that may hold O_CLOEXEC and O_NONBLOCK */
};

/* For EACH_FORWARDED_CALL, in an array of signatures. */
#define SIGNATURE(number, traits, open_flags, ...) [number] = {traits, {__VA_ARGS__}, open_flags},
