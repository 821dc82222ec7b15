/* The guest's copy of the pages of a mapped file, which all its ranks share.
 *
 * A cache's lock comes before any rank's lock, and is held across calls to the host. Unless their
 * comment says otherwise, the functions here expect the cache's lock and no rank's. */
#pragma once

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define LARGEST_FILE (1UL << 48) /* what a page tree can index */

struct cached_page {
    uint64_t index;
    char *data; /* NULL if it is all zeros, and no rank has touched it yet */
    /* The page as the host last had it. Only a dirty page has one, and only a dirty page is
     * writable in the page tables. The bytes that differ from it are the ones to write back. */
    char *twin;
};

struct page_cache {
    struct page_cache *next;
    dev_t device;
    ino_t inode;
    int references;      /* under the lock of the table of caches */
    _Atomic int64_t due; /* when to write it back, or 0; NEVER for MPI's own segments */

    pthread_mutex_t lock;
    struct attachment *attachments;
    struct page_tree *pages, *dirty;
    uint64_t size; /* of the file, when last asked. No cached page lies wholly past it */
    bool unlinked, name_checked;
    uint64_t frames;    /* pages of memory that it holds */
    uint64_t read_next; /* the page after the last one read, which shows sequential access */
    int64_t rest_until; /* a long write-back is followed by a longer pause */
};

/* mm/page_tree.c */
void page_tree_set(struct page_tree **tree, uint64_t index, struct cached_page *page); /* NULL removes */
struct cached_page *page_tree_next(struct page_tree *tree, uint64_t index); /* at INDEX or later */
struct cached_page *page_tree_find(struct page_tree *tree, uint64_t index);

/* mm/page_cache.c. The first four need no lock. */
struct page_cache *cache_get(const struct stat *file, bool create); /* with a reference */
struct page_cache *cache_next_scheduled(struct page_cache *previous); /* puts PREVIOUS */
void cache_hold(struct page_cache *cache);
void cache_put(struct page_cache *cache);
extern char cache_zero_page[PAGE]; /* the twin of every page that was all zeros */
char *cache_new_frame(struct page_cache *cache, const char *content);
void cache_make_dirty(struct page_cache *cache, struct cached_page *page);
void cache_make_clean(struct page_cache *cache, struct cached_page *page);
void cache_set_twin(struct page_cache *cache, struct cached_page *page, const char *content);
/* Makes a call whose first argument is the file. A rank that maps the file lends its descriptor
 * and its proxy: RANK, if it can. */
long cache_call(struct page_cache *cache, struct rank *rank, struct host_call *call);
long cache_update_size(struct page_cache *cache, struct rank *rank);
long cache_read(struct page_cache *cache, struct rank *rank, uint64_t index);
/* Brings the cached bytes of a range up to date, but keeps stores that are not yet written back. */
long cache_reload(struct page_cache *cache, struct rank *rank, uint64_t start, uint64_t end);
void cache_drop_from(struct page_cache *cache, uint64_t index);

/* mm/filemap.c. Changes the page tables of every rank that maps the file, from a page on. */
void filemap_revoke(struct page_cache *cache, uint64_t index, bool only_writing);

/* mm/writeback.c. A failure ends every rank that may have stored to the file. */
bool cache_is_mpi_segment(struct page_cache *cache); /* it must have an attachment */
void writeback_range(struct page_cache *cache, struct rank *rank, uint64_t start, uint64_t end);
void writeback_and_clean(struct page_cache *cache, struct rank *rank);
void writeback_before_unmap(struct page_cache *cache, struct attachment *attachment);
void writeback_schedule(struct page_cache *cache);
void writeback_start(void);
bool writeback_run(int64_t now); /* needs no lock; true if some file is due later */
