/* The kernel writes a shared mapping back in whole pages. That would undo what another guest, or the
 * host, has written to other bytes of the same page. So the server keeps a shadow copy of each page
 * as the kernel got it, and sends the host only the bytes that differ from that.
 *
 * FUSE is not told of mmap. So a file has shadows whenever it is open for both reading and writing,
 * which a writable shared mapping needs. Nor is it told when the kernel drops a page. So when the
 * shadows take too much memory, the kernel is made to drop those files' pages. */
#include "fuse/server.h"

#include <search.h>
#include <sys/sysinfo.h>

#define PAGE 4096
#define SHARE_OF_MEMORY 8 /* shadows may take one part in so many */

struct shadow_page {
    uint64_t index;
    char bytes[PAGE];
};

struct shadow {
    struct shadow *next;
    struct node *node;
    unsigned users;
    void *pages;   /* a tree, for tsearch */
    void *retired; /* the same, of pages that the kernel is being made to drop */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct shadow *shadows;
static size_t page_count;
static bool evicting;

static int compare_pages(const void *one, const void *other)
{
    const uint64_t *a = one, *b = other;
    return (*a > *b) - (*a < *b);
}

static void free_page(void *page)
{
    page_count--;
    free(page);
}

static struct shadow_page *find_in(void **tree, uint64_t index)
{
    struct shadow_page **found = tfind(&index, tree, compare_pages);
    return found ? *found : NULL;
}

static struct shadow_page *find(struct shadow *shadow, uint64_t index)
{
    return find_in(&shadow->pages, index) ?: find_in(&shadow->retired, index);
}

static struct shadow_page *add(struct shadow *shadow, uint64_t index)
{
    struct shadow_page *page = resize(NULL, sizeof *page);
    page->index = index;
    if (!tsearch(page, &shadow->pages, compare_pages))
        die("out of memory");
    page_count++;
    return page;
}

bool shadow_hold(struct node *node)
{
    pthread_mutex_lock(&lock);
    bool is_new = !node->shadow;
    if (is_new) {
        *(node->shadow = allocate(sizeof *node->shadow)) = (struct shadow){.next = shadows, .node = node};
        shadows = node->shadow;
        node_hold(node);
    }
    node->shadow->users++;
    pthread_mutex_unlock(&lock);
    return is_new;
}

static void release(struct shadow *shadow)
{
    if (--shadow->users)
        return;
    struct shadow **slot = &shadows;
    while (*slot != shadow)
        slot = &(*slot)->next;
    *slot = shadow->next;
    tdestroy(shadow->pages, free_page);
    shadow->node->shadow = NULL;
    node_release(shadow->node, 1);
    free(shadow);
}

void shadow_release(struct node *node)
{
    pthread_mutex_lock(&lock);
    release(node->shadow);
    pthread_mutex_unlock(&lock);
}

static void *evict(void *unused)
{
    pthread_mutex_lock(&lock);
    for (struct shadow *shadow = shadows, *next; shadow; shadow = next) {
        shadow->users++;
        if ((shadow->retired = shadow->pages)) {
            shadow->pages = NULL;
            pthread_mutex_unlock(&lock);
            drop_cached_data(shadow->node);
            await_write_back();
            pthread_mutex_lock(&lock);
            tdestroy(shadow->retired, free_page);
            shadow->retired = NULL;
        }
        next = shadow->next;
        release(shadow);
    }
    evicting = false;
    pthread_mutex_unlock(&lock);
    return unused;
}

/* Eviction waits for requests that are being served, so it needs a thread of its own. */
static void limit_memory(void)
{
    static size_t most_pages;
    struct sysinfo memory;
    if (!most_pages && !sysinfo(&memory))
        most_pages = memory.totalram * memory.mem_unit / PAGE / SHARE_OF_MEMORY;
    if (page_count > most_pages && !evicting) {
        evicting = true;
        start_thread(evict, NULL, -1);
    }
}

void shadow_record(struct node *node, uint64_t offset, const char *data, size_t size)
{
    pthread_mutex_lock(&lock);
    struct shadow *shadow = node->shadow;
    for (size_t done = 0, part; shadow && done < size; done += part) {
        uint64_t index = (offset + done) / PAGE, within = (offset + done) % PAGE;
        part = LESSER(size - done, PAGE - within);
        /* The kernel keeps a part of a page only if it has the rest already. */
        struct shadow_page *page = part < PAGE ? find(shadow, index)
                                               : find_in(&shadow->pages, index) ?: add(shadow, index);
        if (page)
            memcpy(page->bytes + within, data + done, part);
    }
    limit_memory();
    pthread_mutex_unlock(&lock);
}

void shadow_record_hole(struct node *node, uint64_t offset, uint64_t size)
{
    /* The kernel drops the pages that are wholly in a hole, and clears its part of the outer two. */
    static const char zeros[PAGE];
    uint64_t head = LESSER(size, -offset % PAGE), tail = (size - head) % PAGE;
    shadow_record(node, offset, zeros, head);
    shadow_record(node, offset + size - tail, zeros, tail);
}

void shadow_compare(struct node *node, uint64_t offset, const char *data, size_t size, bool *changed)
{
    pthread_mutex_lock(&lock);
    for (size_t done = 0, part; done < size; done += part) {
        uint64_t within = (offset + done) % PAGE;
        struct shadow_page *page = node->shadow ? find(node->shadow, (offset + done) / PAGE) : NULL;
        part = LESSER(size - done, PAGE - within);
        for (size_t i = 0; i < part; i++)
            changed[done + i] = !page || page->bytes[within + i] != data[done + i];
        if (page)
            memcpy(page->bytes + within, data + done, part);
    }
    pthread_mutex_unlock(&lock);
}
