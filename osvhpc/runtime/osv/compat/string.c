/* OSv copies with string instructions, which an emulator runs a word at a time, and v0.57.0 built
 * by GCC 12 garbles a short memmove whose ends overlap. The runtime uses these instead. */
#include <cpuid.h>
#include <string.h>

#include "util.h"

#define HIDDEN __attribute__((visibility("hidden")))
#define BIT_ERMS (1 << 9) /* the CPU is good at `rep movsb` */
/* Without it, the compiler would turn a loop that copies into a call to these very functions. */
#define OPAQUE(pointer) __asm__ volatile("" : "+r"(pointer) : : "memory")

#define LINE 64 /* of the CPU's cache */
#define BLOCK (16 * LINE)

static bool has_fast_strings(void)
{
    static int known = -1;
    unsigned a, b, c, d;
    if (known < 0)
        known = __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & BIT_ERMS;
    return known;
}

HIDDEN void *memcpy(void *restrict to, const void *restrict from, size_t size)
{
    char *next = to;
    if (size >= 4 * LINE && has_fast_strings()) {
        __asm__ volatile("rep movsb" : "+D"(next), "+S"(from), "+c"(size) : : "memory");
        return to;
    }
    /* Another core has often just written the data. So the first word of each line goes first, and
     * the CPU then waits for all the block's lines at once. */
    for (; size >= BLOCK; size -= BLOCK, next += BLOCK, from += BLOCK) {
        __asm__ volatile(".irp word, 0, 8, 16, 24, 32, 40, 48, 56\n"
                         ".irp line, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
                         "mov 64 * \\line + \\word(%1), %%rax\n mov %%rax, 64 * \\line + \\word(%0)\n"
                         ".endr\n .endr"
                         : : "r"(next), "r"(from) : "rax", "memory");
    }
    for (; size >= LINE; size -= LINE, next += LINE, from += LINE) {
        /* Eight words in a row. An emulator takes twice as long with vector registers. */
        __asm__ volatile(".irp at, 0, 8, 16, 24, 32, 40, 48, 56\n mov \\at(%1), %%rax\n mov %%rax, \\at(%0)\n .endr"
                         : : "r"(next), "r"(from) : "rax", "memory");
    }
    for (; size >= 8; size -= 8, next += 8, from += 8) {
        __builtin_memcpy(next, from, 8);
        OPAQUE(next);
    }
    for (; size; size--, next++, from++) {
        *next = *(const char *)from;
        OPAQUE(next);
    }
    return to;
}

HIDDEN void *memmove(void *to, const void *from, size_t size)
{
    char buffer[1024], *through = buffer;
    for (size_t done = 0, part; done < size; done += part) {
        part = LESSER(size - done, sizeof buffer);
        size_t at = to < from ? done : size - done - part;
        OPAQUE(part);
        memcpy(through, (const char *)from + at, part);
        OPAQUE(through);
        memcpy((char *)to + at, through, part);
    }
    return to;
}
