/* OSv cannot map the host's files. So when a process faults in a shared mapping, it gets a page of
 * the guest's cache of that file. The ranks of a guest get the same pages, which is how MPI's shared
 * memory works.
 *
 * A process's entries are changed only under its lock, so memory that rank_owns has just checked
 * cannot fault while the runtime uses it. */
#include "mm/page_cache.h"
#include "mm/page_table.h"

#define FAULT_AROUND 16UL /* a read maps this many pages, where they are cached */
#define LOW_MEMORY (16UL << 20)
#define WORTH_EVICTING 4096 /* pages */

static void lock_cache(struct rank *rank, struct page_cache *cache)
{
    pthread_mutex_unlock(&rank->lock);
    pthread_mutex_lock(&cache->lock);
}

static void unlock_and_put(struct rank *rank, struct page_cache *cache)
{
    pthread_mutex_unlock(&cache->lock);
    cache_put(cache);
    pthread_mutex_lock(&rank->lock);
}

static uint64_t end_of(uint64_t offset, uint64_t size)
{
    return LESSER(offset, LARGEST_FILE) + LESSER(size, LARGEST_FILE);
}

bool filemap_exists(const struct stat *file)
{
    struct page_cache *cache = cache_get(file, false);
    if (cache)
        cache_put(cache);
    return cache;
}

bool filemap_is_writable(struct rank *rank, const struct stat *file)
{
    struct page_cache *cache = cache_get(file, false);
    if (!cache)
        return false;
    lock_cache(rank, cache);
    struct attachment *each = cache->attachments;
    while (each && !each->may_write)
        each = each->next_in_cache;
    unlock_and_put(rank, cache);
    return each;
}

void filemap_flush(struct rank *rank, const struct stat *file, uint64_t offset, uint64_t size, bool may_grow)
{
    struct page_cache *cache = cache_get(file, false);
    if (!cache)
        return;
    lock_cache(rank, cache);
    writeback_range(cache, rank, offset, end_of(offset, size));
    if (may_grow) /* stores just past the end must be discarded before they become part of the file */
        writeback_range(cache, rank, cache->size, ROUND_UP(cache->size, PAGE));
    unlock_and_put(rank, cache);
}

void filemap_flush_all(struct rank *rank)
{
    pthread_mutex_unlock(&rank->lock);
    for (struct page_cache *cache = NULL; (cache = cache_next_scheduled(cache));) {
        pthread_mutex_lock(&cache->lock);
        writeback_range(cache, rank, 0, LARGEST_FILE);
        pthread_mutex_unlock(&cache->lock);
    }
    pthread_mutex_lock(&rank->lock);
}

long filemap_reload(struct rank *rank, const struct stat *file, uint64_t offset, uint64_t size)
{
    struct page_cache *cache = cache_get(file, false);
    if (!cache)
        return 0;
    lock_cache(rank, cache);
    long error = !cache->attachments ? 0
                 : cache_update_size(cache, rank) ?: cache_reload(cache, rank, offset, end_of(offset, size));
    unlock_and_put(rank, cache);
    return error;
}

static void join_cache(struct attachment *attachment)
{
    struct page_cache *cache = attachment->cache;
    if ((attachment->next_in_cache = cache->attachments))
        cache->attachments->previous_in_cache = attachment;
    cache->attachments = attachment;
}

void filemap_hold(struct attachment *copy)
{
    cache_hold(copy->cache);
    copy->next = copy->rank->to_adopt;
    copy->rank->to_adopt = copy;
}

void filemap_adopt(struct rank *parent, struct rank *child)
{
    for (struct attachment *each; (each = child->to_adopt); child->to_adopt = each->next) {
        lock_cache(parent, each->cache);
        join_cache(each);
        pthread_mutex_unlock(&each->cache->lock);
        pthread_mutex_lock(&parent->lock);
    }
}

long filemap_attach(struct task *task, struct file *file, uint64_t offset, uint64_t size, bool may_write,
                    struct attachment **result)
{
    if (offset > LARGEST_FILE - size)
        return -EOVERFLOW;
    struct rank *rank = task->rank;
    struct page_cache *cache = cache_get(&file->status, true);
    struct attachment *attachment = *result = allocate(sizeof *attachment);
    *attachment = (struct attachment){.cache = cache, .file = file, .rank = rank, .offset = offset, .size = size,
                                      .may_write = may_write};
    file->references++;
    lock_cache(rank, cache);
    join_cache(attachment);
    /* Every rank maps every other's segment, and nobody outside the guest writes to one. */
    bool is_current = attachment->next_in_cache && cache_is_mpi_segment(cache);
    long error = cache_update_size(cache, rank) ?: is_current ? 0 : cache_reload(cache, rank, offset, offset + size);
    pthread_mutex_unlock(&cache->lock);
    pthread_mutex_lock(&rank->lock);
    if (error)
        attachment_release(task, attachment);
    return error;
}

void filemap_detach(struct rank *rank, struct attachment *attachment)
{
    struct page_cache *cache = attachment->cache;
    lock_cache(rank, cache);
    writeback_before_unmap(cache, attachment);
    struct attachment *previous = attachment->previous_in_cache, *next = attachment->next_in_cache;
    *(previous ? &previous->next_in_cache : &cache->attachments) = next;
    if (next)
        next->previous_in_cache = previous;
    if (!cache->attachments) { /* the host may now give the inode to another file */
        cache_drop_from(cache, 0);
        cache->due = 0;
        cache->name_checked = false;
    }
    unlock_and_put(rank, cache);
}

void filemap_unmap_all(struct task *task)
{
    struct rank *rank = task->rank;
    for (size_t i = rank->region_count; i--;)
        if (region_cache(&rank->regions[i]))
            region_remove(task, rank->regions[i].start, rank->regions[i].end);
    task_release(task);
}

void filemap_revoke(struct page_cache *cache, uint64_t index, bool only_writing)
{
    for (struct attachment *each = cache->attachments; each; each = each->next_in_cache) {
        if (index * PAGE >= each->offset + each->size || (only_writing && !each->has_writable_pages))
            continue;
        struct rank *rank = each->rank;
        pthread_mutex_lock(&rank->lock);
        regions_await_unpinned(rank);
        uint64_t start = each->address + GREATER(index * PAGE, each->offset) - each->offset;
        struct region *region = region_after(rank, start), *last = rank->regions + rank->region_count;
        for (; region < last && region->start < each->address + each->size; region++) {
            uint64_t from = GREATER(start, region->start);
            if (region->attachment == each && only_writing)
                page_table_protect(rank->page_table, from, region->end, region->protection & ~PROT_WRITE);
            else if (region->attachment == each)
                page_table_unmap(rank->page_table, from, region->end);
        }
        pthread_mutex_unlock(&rank->lock);
        each->has_writable_pages &= !only_writing;
    }
}

static uint64_t index_at(const struct region *region, uint64_t address)
{
    return (region->offset + address - region->start) / PAGE;
}

static void map_page(const struct region *region, uint64_t address, struct cached_page *page, int access)
{
    struct attachment *attachment = region->attachment;
    struct page_cache *cache = attachment->cache;
    struct page_table *table = attachment->rank->page_table;
    page->data = page->data ?: cache_new_frame(cache, cache_zero_page);
    if (access & PROT_WRITE) {
        cache_make_dirty(cache, page);
        attachment->has_stored = attachment->has_writable_pages = true;
        page_table_set(table, address, entry_for(pages_physical(page->data), region->protection, 0));
        return;
    }
    uint64_t start = ROUND_DOWN(address, FAULT_AROUND * PAGE), end = LESSER(start + FAULT_AROUND * PAGE, region->end);
    for (uint64_t at = GREATER(start, region->start); at < end; at += PAGE)
        if ((page = page_tree_find(cache->pages, index_at(region, at))) && page->data && !page_table_entry(table, at))
            page_table_set(table, at, entry_for(pages_physical(page->data), region->protection & ~PROT_WRITE, 0));
}

long filemap_fault(struct rank *rank, uint64_t address, int access)
{
    struct page_cache *cache = region_cache(region_at(rank, address));
    long error = 0;
    cache_hold(cache);
    if (pthread_mutex_trylock(&cache->lock)) {
        lock_cache(rank, cache);
        pthread_mutex_lock(&rank->lock);
    }
    /* Another thread may change the region whenever the rank's lock is given up. */
    for (struct region *region; !error && region_cache(region = region_at(rank, address)) == cache &&
                                (region->protection & access) == access;) {
        uint64_t index = index_at(region, address);
        struct cached_page *page = page_tree_find(cache->pages, index);
        bool must_evict = cache->frames >= WORTH_EVICTING && memory_free() < LOW_MEMORY;
        if (page && !must_evict) {
            map_page(region, ROUND_DOWN(address, PAGE), page, access);
            break;
        }
        pthread_mutex_unlock(&rank->lock);
        if (must_evict) {
            writeback_and_clean(cache, rank);
            cache_drop_from(cache, 0);
        }
        error = cache_read(cache, rank, index);
        pthread_mutex_lock(&rank->lock);
    }
    pthread_mutex_unlock(&cache->lock);
    cache_put(cache);
    return error;
}
