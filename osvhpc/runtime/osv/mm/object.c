/* Linux maps a file, or shared memory, from pages that its kernel keeps. A memory object is such a
 * set of pages. A private mapping of one copies each page that it stores to. */
#include "compat/rofs.h"
#include "mm/page_table.h"

#define GIB (1UL << 30)
#define READ_AROUND (32 * PAGE) /* as on Linux */

struct on_disk {
    pthread_mutex_t reading;
    struct rofs_extent extent;
};

struct memory_object *object_anonymous(uint64_t size)
{
    struct memory_object *object = allocate(sizeof *object + ROUND_UP(size, GIB) / GIB * sizeof *object->by_gib);
    object->references = 1;
    object->size = size;
    return object;
}

struct memory_object *object_from_kernel(const void *mapping, uint64_t size)
{
    struct memory_object *object = object_anonymous(size);
    object->mapping = mapping;
    return object;
}

struct memory_object *object_on_disk(const struct rofs_extent *extent, uint64_t size)
{
    struct memory_object *object = object_anonymous(size);
    object->on_disk = allocate(sizeof *object->on_disk);
    *object->on_disk = (struct on_disk){PTHREAD_MUTEX_INITIALIZER, *extent};
    return object;
}

struct memory_object *object_hold(struct memory_object *object)
{
    if (object)
        object->references++;
    return object;
}

/* Fills an empty slot with a page, which it takes, and gives what the slot then has. */
static uint64_t offer(_Atomic uint64_t *slot, void *page)
{
    uint64_t found = 0;
    if (atomic_compare_exchange_strong(slot, &found, pages_physical(page)))
        return pages_physical(page);
    pages_free(page);
    return found;
}

static void *zeroed_page(void)
{
    return memset(pages_allocate(), 0, PAGE);
}

static _Atomic uint64_t *slot_for(struct memory_object *object, uint64_t offset, bool create)
{
    if (offset >= ROUND_UP(object->size, PAGE))
        return NULL;
    _Atomic uint64_t *slot = &object->by_gib[offset / GIB];
    for (uint64_t unit = HUGE_PAGE; unit >= PAGE; unit /= ENTRIES) {
        uint64_t table = *slot ?: create ? offer(slot, zeroed_page()) : 0;
        if (!table)
            return NULL;
        slot = (_Atomic uint64_t *)pages_virtual(table) + offset / unit % ENTRIES;
    }
    return slot;
}

uint64_t object_find_page(struct memory_object *object, uint64_t offset)
{
    _Atomic uint64_t *slot = slot_for(object, offset, false);
    return slot ? *slot : 0;
}

static bool read_around(struct memory_object *object, uint64_t offset, uint64_t most)
{
    uint64_t start = ROUND_DOWN(offset, most), size = LESSER(most, object->size - start);
    char *pages = rofs_read(object->on_disk->extent, start, size);
    for (uint64_t at = 0; pages && at < size; at += PAGE)
        atomic_compare_exchange_strong(slot_for(object, start + at, true), &(uint64_t){0}, pages_physical(pages + at));
    return pages;
}

uint64_t object_page(struct memory_object *object, uint64_t offset)
{
    _Atomic uint64_t *slot = slot_for(object, offset, true);
    if (!slot || *slot)
        return slot ? *slot : 0;
    if (object->on_disk) {
        pthread_mutex_lock(&object->on_disk->reading); /* ranks tend to want the same page at once */
        if (!*slot && !read_around(object, offset, READ_AROUND))
            read_around(object, offset, PAGE);
        pthread_mutex_unlock(&object->on_disk->reading);
        return *slot;
    }
    if (object->mapping)
        return *slot = pages_resolve(object->mapping + ROUND_DOWN(offset, PAGE));
    return offer(slot, zeroed_page());
}

void object_add_page(struct memory_object *object, uint64_t offset, void *page)
{
    offer(slot_for(object, offset, true), page);
}

static void free_below(uint64_t physical, int levels, bool owns_pages)
{
    uint64_t *slots = pages_virtual(physical);
    for (int i = 0; levels && i < ENTRIES; i++)
        if (slots[i])
            free_below(slots[i], levels - 1, owns_pages);
    if (levels || owns_pages)
        pages_free(slots);
}

void object_put(struct memory_object *object)
{
    if (!object || --object->references)
        return;
    for (uint64_t i = 0; i < ROUND_UP(object->size, GIB) / GIB; i++)
        if (object->by_gib[i])
            free_below(object->by_gib[i], 2, !object->mapping);
    if (object->segment)
        node_shm_detach(object->segment);
    free(object->name);
    free(object);
}
