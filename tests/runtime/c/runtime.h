/* The runtime's headers that the tests use, and what the tests' own files share. */
#pragma once

#include <stdio.h>
#include <unistd.h>

#ifdef GUEST_LINUX
#include "guest.h"
#elif defined GUEST_PROXY
#include "../proxy/proxy.h"
#else
#include "init/boot_script.h"
#include "fs/file.h"
#include "compat/osv_symbols.h"
#include "host/connection.h"
#include "mm/page_cache.h"
#include "mm/page_table.h"
#include "host/virtio_serial.h"
#include "routes.h"
#include "init/yaml.h"
#endif

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s\n", __FILE__, __LINE__, #condition), abort()))

size_t __sanitizer_get_current_allocated_bytes(void);

/* The same sequence in every run, from 0 to LIMIT - 1. */
static inline size_t next_random(size_t limit)
{
    static uint64_t state;
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % limit;
}

/* fake_osv.c: a rank with one task, which is the calling thread and holds the rank's lock. */
struct task *fake_rank_start(void);
void fake_rank_end(struct task *task);

/* fake_proxy.c */
void proxy_send_signal(int number);
extern int proxy_open_files;
