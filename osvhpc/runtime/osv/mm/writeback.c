/* On Linux a store to a shared mapping is in the file at once. Here it is in the guest's copy, and
 * must be sent to the host. Only the bytes that changed are sent, so that writers in other guests
 * and on the host keep theirs. A thread sends them about a second after the first store. */
#include <stdio.h>
#include <unistd.h>

#include "fs/local/local.h"
#include "mm/page_cache.h"

#define DELAY BILLION
#define UNLINKED_DELAY (5 * BILLION) /* nobody can open such a file, but it may yet get a name */
#define LONGEST_DELAY (30 * BILLION) /* as Linux's dirty_expire_centisecs */
#define WORK_SHARE 10 /* the delay is this many times as long as the last write-back took */
#define TICK_MICROSECONDS 250000
#define LONGEST_SPAN (1UL << 30) /* of one CALL_STORE */

/* The changes for one CALL_STORE. */
struct batch {
    struct page_cache *cache;
    struct rank *rank;
    uint64_t start, end; /* in the file */
    struct buffer runs, data;
    long error;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* no other is taken under it */
static pthread_cond_t scheduled = PTHREAD_COND_INITIALIZER;
static bool has_work;

static void path_of(struct page_cache *cache, char path[PATH_MAX])
{
    struct attachment *any = cache->attachments;
    WITH_HELPER_TASK(helper, any->rank);
    pthread_mutex_lock(&any->rank->lock);
    char *name = file_name(&helper, any->file);
    pthread_mutex_unlock(&any->rank->lock);
    snprintf(path, PATH_MAX, "%s", name);
    free(name);
}

/* These files carry MPI's messages between the ranks of one guest, and the host never reads them.
 * Writing them back every second would only slow the messages down, so they wait until the last
 * writer unmaps them. By then MPI has mostly deleted them. */
bool cache_is_mpi_segment(struct page_cache *cache)
{
    static const char *const names[] = {"/vader_segment.", "/sm_segment.", "/osc_sm.", "/osc_rdma.",
                                        "/shm.mpich_", "/shm.Intel_MPI_"};
    char path[PATH_MAX];
    if (cache->name_checked)
        return cache->due == NEVER;
    cache->name_checked = true;
    path_of(cache, path);
    for (size_t i = 0; i < COUNT(names); i++)
        if (after(strrchr(path, '/') ?: "", names[i]))
            cache->due = NEVER;
    return cache->due == NEVER;
}

/* Linux would have sent SIGBUS for the store itself. It is too late for a handler to help, so the
 * ranks just end with that signal, even one that is exiting with status 0. */
static void fail(struct page_cache *cache, long error)
{
    char path[PATH_MAX];
    struct buffer message = {0};
    path_of(cache, path);
    buffer_print(&message, "osvhpc: cannot store the changes to the mapped file %s: %s\n", path,
                 error == -EFAULT ? "its file system is full or failing" : strerror(-error));
    for (struct attachment *each = cache->attachments; each; each = each->next_in_cache) {
        struct rank *rank = each->rank;
        WITH_HELPER_TASK(helper, rank);
        pthread_mutex_lock(&rank->lock);
        if (each->has_stored && (!rank->ending || !rank->status)) {
            struct file *errors = file_peek(rank, STDERR_FILENO);
            if (errors && errors->kind == FILE_HOST)
                HOST(&helper, SYS_write, VALUE(errors->host), INPUT(message.data, message.size), VALUE(message.size));
            rank_end(rank, SIGBUS);
            rank->status = rank->status ?: SIGBUS;
        }
        pthread_mutex_unlock(&rank->lock);
    }
    buffer_free(&message);
}

static void send_batch(struct batch *batch)
{
    if (batch->data.size && !batch->error)
        batch->error = cache_call(batch->cache, batch->rank, &(struct host_call){
            .number = CALL_STORE,
            .arg = {{0}, INPUT(batch->runs.data, batch->runs.size), INPUT(batch->data.data, batch->data.size),
                    VALUE(batch->start), VALUE(batch->runs.size / sizeof(struct store_run))}});
    batch->runs.size = batch->data.size = 0;
}

static void add_run(struct batch *batch, uint64_t offset, const char *data, size_t size)
{
    if (GREATER(batch->data.size, batch->runs.size) >= WIRE_MAX_DATA || offset - batch->start >= LONGEST_SPAN)
        send_batch(batch);
    if (!batch->data.size)
        batch->start = batch->end = ROUND_DOWN(offset, PAGE);
    if (batch->data.size && offset == batch->end)
        ((struct store_run *)(batch->runs.data + batch->runs.size))[-1].size += size;
    else
        buffer_add(&batch->runs, &(struct store_run){offset - batch->end, size}, sizeof(struct store_run));
    buffer_add(&batch->data, data, size);
    batch->end = offset + size;
}

/* With ONE_RUN, unchanged bytes between a page's first and last change are sent too. */
static bool add_changes(struct batch *batch, const struct cached_page *page, const char *now, bool one_run)
{
    const char *was = page->twin;
    size_t size = LESSER(PAGE, batch->cache->size - page->index * PAGE);
    if (!memcmp(now, was, PAGE))
        return false;
    while (size && now[size - 1] == was[size - 1])
        size--;
    for (size_t start = 0, end; start < size; start = end) {
        while (now[start] == was[start])
            start++;
        for (end = one_run ? size : start; end < size && now[end] != was[end];)
            end++;
        add_run(batch, page->index * PAGE + start, now + start, end - start);
    }
    return true;
}

static struct cached_page *dirty_in(struct page_cache *cache, uint64_t start, uint64_t end)
{
    struct cached_page *page = start < end ? page_tree_next(cache->dirty, start / PAGE) : NULL;
    return page && page->index * PAGE < end ? page : NULL;
}

/* Unless the pages are write-protected, ranks may go on storing to them, so they stay dirty. */
static void write_back(struct page_cache *cache, struct rank *rank, uint64_t start, uint64_t end, bool is_protected)
{
    char now[PAGE] __attribute__((aligned(8)));
    if (!dirty_in(cache, start, end))
        return;
    struct batch batch = {.cache = cache, .rank = rank, .error = cache_update_size(cache, rank)};
    /* On the guest's own NFS mounts, each run would be a call to the server. */
    bool one_run = is_local(cache->attachments->file->host);
    for (struct cached_page *page; (page = dirty_in(cache, start, end)); start = (page->index + 1) * PAGE) {
        bool changed = add_changes(&batch, page, is_protected ? page->data : memcpy(now, page->data, PAGE), one_run);
        if (is_protected)
            cache_make_clean(cache, page);
        else if (changed)
            cache_set_twin(cache, page, now);
    }
    send_batch(&batch);
    buffer_free(&batch.runs);
    buffer_free(&batch.data);
    if (batch.error)
        fail(cache, batch.error);
}

void writeback_range(struct page_cache *cache, struct rank *rank, uint64_t start, uint64_t end)
{
    write_back(cache, rank, start, end, false);
}

void writeback_and_clean(struct page_cache *cache, struct rank *rank)
{
    filemap_revoke(cache, 0, true);
    write_back(cache, rank, 0, LARGEST_FILE, true);
}

static bool has_other_writer(struct page_cache *cache, struct attachment *attachment)
{
    struct attachment *other = cache->attachments;
    while (other && (other == attachment || !other->may_write))
        other = other->next_in_cache;
    return other;
}

void writeback_before_unmap(struct page_cache *cache, struct attachment *attachment)
{
    bool is_last = !attachment->next_in_cache && cache->attachments == attachment;
    if (!attachment->may_write || !cache->dirty)
        return;
    if (!cache_is_mpi_segment(cache))
        write_back(cache, attachment->rank, attachment->offset, attachment->offset + attachment->size, is_last);
    else if (!has_other_writer(cache, attachment) && (cache_update_size(cache, attachment->rank) || !cache->unlinked))
        write_back(cache, attachment->rank, 0, LARGEST_FILE, is_last);
}

static void write_back_unasked(struct page_cache *cache)
{
    if (!cache->dirty) {
        cache->due = 0;
        return;
    }
    if (cache_is_mpi_segment(cache))
        return;
    int64_t start = clock_now();
    if (!cache_update_size(cache, NULL) && cache->unlinked) {
        cache->due = start + UNLINKED_DELAY;
        return;
    }
    writeback_and_clean(cache, NULL);
    int64_t end = clock_now();
    cache->rest_until = end + LESSER((end - start) * WORK_SHARE, LONGEST_DELAY);
    cache->due = 0;
}

bool writeback_run(int64_t now)
{
    bool more = false;
    for (struct page_cache *cache = NULL; (cache = cache_next_scheduled(cache));) {
        if (cache->due <= now) {
            pthread_mutex_lock(&cache->lock);
            write_back_unasked(cache);
            pthread_mutex_unlock(&cache->lock);
        }
        more |= cache->due && cache->due != NEVER;
    }
    return more;
}

static void *run(void *unused)
{
    for (bool more = false;; more = writeback_run(clock_now())) {
        pthread_mutex_lock(&lock);
        while (!more && !has_work)
            pthread_cond_wait(&scheduled, &lock);
        has_work = false;
        pthread_mutex_unlock(&lock);
        usleep(TICK_MICROSECONDS);
    }
    return unused;
}

void writeback_start(void)
{
    start_thread(run, NULL, -1);
}

void writeback_schedule(struct page_cache *cache)
{
    static struct once once = ONCE_INITIALIZER;
    if (cache->due)
        return;
    int64_t soon = clock_now() + DELAY;
    cache->due = GREATER(soon, cache->rest_until);
    run_once_only(&once, writeback_start);
    pthread_mutex_lock(&lock);
    has_work = true;
    pthread_cond_signal(&scheduled);
    pthread_mutex_unlock(&lock);
}
