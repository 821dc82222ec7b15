/* OSv has room for a thread's x87, SSE and AVX registers only. Linux gives a program all that the
 * CPU has, so each thread of a rank has an area of its own, sized from CPUID. */
#include "arch/xstate.h"

#include <cpuid.h>
#include <stdlib.h>
#include <string.h>

#include "util.h"

#define XSAVE_LEAF 0xd
#define FIRST_EXTENDED 2 /* x87 and SSE have their places in struct xstate */
#define X87 1
#define SSE 2
#define DEFAULT_X87_CONTROL 0x37f
#define FRAME_MAGIC 0x46505853

_Static_assert(sizeof(struct xstate) == 576, "the legacy area and the header");

uint64_t xstate_enabled = XSTATE_OF_OSV;
static struct {
    uint32_t offset, size;
} components[64];
static size_t largest;

uint64_t xstate_offered(void)
{
    unsigned low, size, most, high;
    __cpuid_count(XSAVE_LEAF, 0, low, size, most, high);
    return (uint64_t)high << 32 | low;
}

/* CPUID leaves the guest each time, so it is asked only here. */
void xstate_measure(void)
{
    uint64_t offered = xstate_offered();
    unsigned flags, unused;
    for (unsigned i = FIRST_EXTENDED; i < COUNT(components); i++)
        if (offered >> i & 1)
            __cpuid_count(XSAVE_LEAF, i, components[i].size, components[i].offset, flags, unused);
    xstate_enabled &= offered;
    largest = (xstate_size(offered) + 63) & ~63UL;
}

size_t xstate_offset(unsigned component)
{
    return components[component].offset;
}

size_t xstate_size(uint64_t wanted)
{
    size_t size = sizeof(struct xstate);
    for (unsigned i = FIRST_EXTENDED; i < COUNT(components); i++)
        if (wanted >> i & 1)
            size = GREATER(size, components[i].offset + components[i].size);
    return size;
}

struct xstate *xstate_allocate(void)
{
    struct xstate *state = aligned_alloc(_Alignof(struct xstate), largest);
    if (!state)
        die("out of memory");
    xstate_reset(memset(state, 0, largest));
    return state;
}

void xstate_reset(struct xstate *state)
{
    *state = (struct xstate){.mxcsr = DEFAULT_MXCSR};
}

void xstate_copy(struct xstate *to, const struct xstate *from)
{
    memcpy(to, from, largest);
}

size_t xstate_publish(struct xstate *state)
{
    /* XSAVEOPT skips what is in its initial state, and handlers read these two without asking. */
    if (!(state->in_use & X87)) {
        state->x87_control = DEFAULT_X87_CONTROL;
        state->x87_status = 0;
        memset(state->x87_pointers, 0, sizeof state->x87_pointers);
        memset(state->x87, 0, sizeof state->x87);
    }
    if (!(state->in_use & SSE))
        memset(state->xmm, 0, sizeof state->xmm);
    state->in_use |= X87 | SSE;
    /* Tiles take 8 KiB, which the signal stack of a program that has none need not hold. */
    uint64_t held = xstate_enabled & (state->in_use | ~XSTATE_TILE_DATA);
    size_t size = xstate_size(held);
    state->software = (typeof(state->software)){FRAME_MAGIC, size + sizeof(uint32_t), held, size, {0}};
    return size;
}

void xstate_sanitize(struct xstate *state)
{
    state->mxcsr &= 0xffff;
    state->in_use &= xstate_enabled;
    memset(state->reserved, 0, sizeof state->reserved);
}
