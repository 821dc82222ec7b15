/* On Linux, a file's mappings and its reads and writes use the same pages. Here reads and writes go
 * to the host, so the guest keeps its own copy of each mapped page, and this file keeps that copy
 * up to date. mm/writeback.c carries changes the other way. */
#include "mm/page_cache.h"

#define BUCKETS 256
#define READ_AROUND 32UL /* pages that are read together */
#define READ_AHEAD (WIRE_MAX_BUFFER / PAGE) /* and for a program that goes through a file in order */

char cache_zero_page[PAGE];
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER; /* no other is taken under it */
static struct page_cache *_Atomic table[BUCKETS];

struct page_cache *cache_get(const struct stat *file, bool create)
{
    struct page_cache *_Atomic *bucket = &table[file->st_ino % BUCKETS];
    if (!S_ISREG(file->st_mode) || (!*bucket && !create))
        return NULL;
    pthread_mutex_lock(&table_lock);
    struct page_cache *cache = *bucket;
    while (cache && (cache->inode != file->st_ino || cache->device != file->st_dev))
        cache = cache->next;
    if (!cache && create) {
        cache = allocate(sizeof *cache);
        *cache = (struct page_cache){.next = *bucket, .device = file->st_dev, .inode = file->st_ino};
        pthread_mutex_init(&cache->lock, NULL);
        *bucket = cache;
    }
    if (cache)
        cache->references++;
    pthread_mutex_unlock(&table_lock);
    return cache;
}

struct page_cache *cache_next_scheduled(struct page_cache *previous)
{
    pthread_mutex_lock(&table_lock);
    unsigned bucket = previous ? previous->inode % BUCKETS : 0;
    struct page_cache *cache = previous ? previous->next : table[0];
    while (cache ? !cache->due || cache->due == NEVER : ++bucket < BUCKETS)
        cache = cache ? cache->next : table[bucket];
    if (cache)
        cache->references++;
    pthread_mutex_unlock(&table_lock);
    if (previous)
        cache_put(previous);
    return cache;
}

void cache_hold(struct page_cache *cache)
{
    pthread_mutex_lock(&table_lock);
    cache->references++;
    pthread_mutex_unlock(&table_lock);
}

/* Its pages went with its last attachment. */
void cache_put(struct page_cache *cache)
{
    pthread_mutex_lock(&table_lock);
    if (!--cache->references) {
        struct page_cache *before = table[cache->inode % BUCKETS];
        while (before != cache && before->next != cache)
            before = before->next;
        if (before == cache)
            table[cache->inode % BUCKETS] = cache->next;
        else
            before->next = cache->next;
        pthread_mutex_destroy(&cache->lock);
        free(cache);
    }
    pthread_mutex_unlock(&table_lock);
}

char *cache_new_frame(struct page_cache *cache, const char *content)
{
    cache->frames++;
    return memcpy(pages_allocate(), content, PAGE);
}

static void free_frame(struct page_cache *cache, char *frame)
{
    if (frame && frame != cache_zero_page) {
        cache->frames--;
        pages_free(frame);
    }
}

static bool is_zero(const char *page)
{
    const uint64_t *word = (const void *)page, *end = word + PAGE / sizeof *word;
    while (word < end && !*word)
        word++;
    return word == end;
}

void cache_set_twin(struct page_cache *cache, struct cached_page *page, const char *content)
{
    free_frame(cache, page->twin);
    page->twin = is_zero(content) ? cache_zero_page : cache_new_frame(cache, content);
}

void cache_make_dirty(struct page_cache *cache, struct cached_page *page)
{
    if (page->twin)
        return;
    cache_set_twin(cache, page, page->data);
    page_tree_set(&cache->dirty, page->index, page);
    writeback_schedule(cache);
}

void cache_make_clean(struct page_cache *cache, struct cached_page *page)
{
    if (page->twin)
        page_tree_set(&cache->dirty, page->index, NULL);
    free_frame(cache, page->twin);
    page->twin = NULL;
}

static void drop(struct page_cache *cache, struct cached_page *page)
{
    cache_make_clean(cache, page);
    page_tree_set(&cache->pages, page->index, NULL);
    free_frame(cache, page->data);
    free(page);
}

void cache_drop_from(struct page_cache *cache, uint64_t index)
{
    if (page_tree_next(cache->pages, index))
        filemap_revoke(cache, index, false);
    for (struct cached_page *page; (page = page_tree_next(cache->pages, index));)
        drop(cache, page);
}

static struct attachment *choose_lender(struct page_cache *cache, struct rank *rank, bool to_write)
{
    struct attachment *other = NULL;
    for (struct attachment *each = cache->attachments; each; each = each->next_in_cache) {
        bool is_wanted = !rank || each->rank == rank;
        if ((to_write && !each->may_write) || (other && !is_wanted) || connection_broken(each->rank->connection))
            continue;
        if (is_wanted)
            return each;
        other = each;
    }
    return other;
}

long cache_call(struct page_cache *cache, struct rank *rank, struct host_call *call)
{
    for (struct attachment *lender; (lender = choose_lender(cache, rank, call->number == CALL_STORE));) {
        WITH_HELPER_TASK(helper, lender->rank);
        call->arg[0].value = lender->file->host;
        pthread_mutex_lock(&lender->rank->lock);
        long result = host_call(&helper, call);
        pthread_mutex_unlock(&lender->rank->lock);
        if (result >= 0 || !connection_broken(lender->rank->connection))
            return result;
    }
    return -EIO;
}

/* Gives how many bytes the host sent. The rest are zeros, or past the file's end. */
static long load(struct page_cache *cache, struct rank *rank, char *to, uint64_t size, uint64_t offset)
{
    long got = cache_call(cache, rank, &(struct host_call){
        .number = CALL_LOAD, .trimmed = 2, .arg = {{0}, OUTPUT(to, size), VALUE(size), VALUE(offset)}});
    if (got >= 0)
        memset(to + got, 0, LESSER(ROUND_UP(offset + got, PAGE) - offset, size) - got);
    return got;
}

/* Ranks may be storing to a dirty page meanwhile, so each byte is swapped only if it is unchanged. */
static void merge(struct page_cache *cache, struct cached_page *page, size_t at, const char *fresh, size_t size)
{
    if (!page->twin) {
        memcpy(page->data + at, fresh, size);
        return;
    }
    if (page->twin == cache_zero_page)
        page->twin = cache_new_frame(cache, cache_zero_page);
    for (; size--; at++, fresh++) {
        if (page->twin[at] != *fresh)
            __sync_bool_compare_and_swap(page->data + at, page->twin[at], *fresh);
        page->twin[at] = *fresh;
    }
}

long cache_reload(struct page_cache *cache, struct rank *rank, uint64_t start, uint64_t end)
{
    for (struct cached_page *page; start < end && (page = page_tree_next(cache->pages, start / PAGE));) {
        if ((start = GREATER(start, page->index * PAGE)) >= end)
            break;
        if (!page->data) {
            drop(cache, page);
            continue;
        }
        uint64_t until = (page->index + 1) * PAGE, limit = LESSER(end, start + WIRE_MAX_BUFFER);
        while (until < limit && (page = page_tree_find(cache->pages, until / PAGE)) && page->data)
            until += PAGE;
        until = LESSER(until, limit);
        char *fresh = resize(NULL, until - start);
        long got = load(cache, rank, fresh, until - start, start);
        for (uint64_t done = 0, part; got >= 0 && start < until; start += part, done += part) {
            part = LESSER(until - start, PAGE - start % PAGE);
            merge(cache, page_tree_find(cache->pages, start / PAGE), start % PAGE,
                  done < (uint64_t)got ? fresh + done : cache_zero_page, part);
        }
        free(fresh);
        if (got < 0)
            return got;
    }
    return 0;
}

long cache_update_size(struct page_cache *cache, struct rank *rank)
{
    struct stat now;
    long error = cache_call(cache, rank, &(struct host_call){
        .number = SYS_fstat, .arg = {{0}, OUTPUT(&now, sizeof now)}});
    if (error)
        return error;
    uint64_t size = LESSER((uint64_t)now.st_size, LARGEST_FILE), common = LESSER(size, cache->size);
    cache->unlinked = !now.st_nlink;
    if (size == cache->size)
        return 0;
    cache->size = size;
    cache_drop_from(cache, ROUND_UP(size, PAGE) / PAGE);
    return cache_reload(cache, rank, common, ROUND_UP(common, PAGE));
}

long cache_read(struct page_cache *cache, struct rank *rank, uint64_t index)
{
    long error = index * PAGE < cache->size ? 0 : cache_update_size(cache, rank);
    if (error || index * PAGE >= cache->size)
        return error ?: -EFAULT;
    bool in_order = index && index == cache->read_next;
    uint64_t first = in_order ? index : ROUND_DOWN(index, READ_AROUND);
    uint64_t end = LESSER(first + (in_order ? READ_AHEAD : READ_AROUND), ROUND_UP(cache->size, PAGE) / PAGE);
    char *content = resize(NULL, (end - first) * PAGE);
    long got = load(cache, rank, content, (end - first) * PAGE, first * PAGE);
    /* A short answer is zeros, unless somebody outside the guest has truncated the file. */
    error = got < 0 ? got : (uint64_t)got <= (index - first) * PAGE ? cache_update_size(cache, rank) : 0;
    for (uint64_t each = first; !error && each < end && each * PAGE < cache->size; each++) {
        uint64_t at = (each - first) * PAGE;
        if (page_tree_find(cache->pages, each))
            continue;
        struct cached_page *page = allocate(sizeof *page);
        page->index = each;
        page->data = at < (uint64_t)got && !is_zero(content + at) ? cache_new_frame(cache, content + at) : NULL;
        page_tree_set(&cache->pages, each, page);
    }
    free(content);
    cache->read_next = end;
    return error;
}
