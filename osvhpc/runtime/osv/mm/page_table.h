/* A process's page tables. The functions expect the lock of the rank that owns them. */
#pragma once

#include "mm/mm.h"

#define LEVEL_BITS 9
#define ENTRIES (1 << LEVEL_BITS)
#define ROOT_SHIFT 39

#define ENTRY_PRESENT 1UL
#define ENTRY_WRITABLE 2UL
#define ENTRY_USER 4UL     /* a page with no access lacks only this */
#define ENTRY_USED 0x60UL  /* accessed and dirty: set in advance, so that the CPU never writes an entry */
#define ENTRY_HUGE 0x80UL
#define ENTRY_OWNED 0x200UL /* the page is private memory, and is freed with its last entry */
#define ENTRY_NO_EXECUTE (1UL << 63)
#define ENTRY_ADDRESS 0x000ffffffffff000UL
#define ENTRY_TABLE 0x27UL /* present, writable, user and accessed */

#define CHANGES_LISTED 16
#define HIDES_KERNEL 1UL

struct page_table {
    /* What a CPU reads, with no lock, as it enters the process's code (arch/paging.c). */
    _Atomic uint64_t cr3;     /* with HIDES_KERNEL if the process has taken the kernel's addresses */
    _Atomic uint64_t changes; /* counts the entries that have changed */
    volatile uint64_t changed[CHANGES_LISTED]; /* the addresses of the latest */
    atomic_int running;       /* tasks that may be in the process's code */

    uint64_t *root;
    uint64_t *lasting_root; /* never freed: a CPU keeps it loaded until it runs another process */
    uint64_t resident, most_resident; /* bytes */
    struct page_table *next_unused;
};

struct page_table *page_table_create(void);
void page_table_release(struct page_table *table); /* once it has no pages */
/* Lets the process map the kernel's own addresses. Each system call then costs a TLB flush. */
void page_table_hide_kernel(struct page_table *table);

/* The entry for an address, or 0. */
uint64_t page_table_entry(struct page_table *table, uint64_t address);
/* The place of an entry that is not 0. Those of the next small pages follow, up to a huge page's end. */
const uint64_t *page_table_entries(struct page_table *table, uint64_t address);
uint64_t entry_for(uint64_t physical, int protection, uint64_t flags);
static inline bool entry_allows(uint64_t entry, int access)
{
    return entry & ENTRY_USER && (entry & ENTRY_WRITABLE || !(access & PROT_WRITE)) &&
           !(entry & ENTRY_NO_EXECUTE && access & PROT_EXEC);
}
static inline uint64_t entry_size(uint64_t entry) { return entry & ENTRY_HUGE ? HUGE_PAGE : PAGE; }

/* Sets a small page's entry, or a huge page's where page_table_fits_huge or one is already. */
void page_table_set(struct page_table *table, uint64_t address, uint64_t entry);
bool page_table_fits_huge(struct page_table *table, uint64_t address);

struct residency {
    uint64_t all, anonymous, huge; /* bytes */
};

struct residency page_table_count(struct page_table *table, uint64_t start, uint64_t end);

/* When these return, no CPU uses the old entries. */
void page_table_unmap(struct page_table *table, uint64_t start, uint64_t end);
void page_table_protect(struct page_table *table, uint64_t start, uint64_t end, int protection);
void page_table_move(struct page_table *table, uint64_t start, uint64_t end, uint64_t to);
/* Gives CHILD the same pages. Private ones become copy-on-write, after page_table_flush. */
void page_table_share(struct page_table *table, struct page_table *child, uint64_t start, uint64_t end);
void page_table_flush(struct page_table *table);

/* mm/frames.c: how many entries have each private page. These need no lock. */
void frames_share(uint64_t physical, uint64_t size);
bool frames_are_shared(uint64_t physical, uint64_t size);
void frames_put(uint64_t physical, uint64_t size);
