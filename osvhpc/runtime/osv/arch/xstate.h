/* A thread's floating-point and vector registers, in the layout of the XSAVE instruction. */
#pragma once

#define DEFAULT_MXCSR 0x1f80
#define XSTATE_OF_OSV 7 /* x87, SSE and AVX: all that OSv enables, and has room for */

#ifndef __ASSEMBLER__
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Sets of XCR0's bits, each of which the CPU enables as a whole. */
#define XSTATE_MPX 0x18UL
#define XSTATE_AVX512 0xe0UL
#define XSTATE_PKRU 0x200UL
#define XSTATE_TILE_CONFIG 0x20000UL
#define XSTATE_TILE_DATA 0x40000UL
#define XSTATE_AMX (XSTATE_TILE_CONFIG | XSTATE_TILE_DATA)

/* The start of the area. Further components follow, at offsets that CPUID gives. */
struct xstate {
    uint16_t x87_control, x87_status;
    uint8_t x87_pointers[20];
    uint32_t mxcsr, mxcsr_mask;
    uint8_t x87[128], xmm[256], unused[48];
    struct { /* Linux's description of the area, in a signal frame */
        uint32_t magic, extended_size;
        uint64_t components;
        uint32_t size, padding[7];
    } software;
    uint64_t in_use; /* the other components are in their initial state, whatever the area holds */
    uint64_t reserved[7];
} __attribute__((aligned(64)));

extern uint64_t xstate_enabled; /* XCR0 while a rank runs */

uint64_t xstate_offered(void); /* by CPUID */
void xstate_measure(void);     /* before any of the rest */
size_t xstate_offset(unsigned component);
size_t xstate_size(uint64_t components);
struct xstate *xstate_allocate(void); /* in the initial state; free() takes it back */
void xstate_reset(struct xstate *state);
void xstate_copy(struct xstate *to, const struct xstate *from);
/* Readies the area for a signal handler to read, and returns how many of its bytes that takes. */
size_t xstate_publish(struct xstate *state);
/* Clears what would make XRSTOR fault, in an area that a rank has written. */
void xstate_sanitize(struct xstate *state);
#endif
