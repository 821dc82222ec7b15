/* On Linux all private mappings of a file share its cached pages. Here they share a memory object:
 * the file's copy on the guest's disk, or what has been read of it from the host. An object is used
 * again only while the file has the same size and times, so it cannot go stale. */
#include <stdio.h>

#include "fs/local/local.h"
#include "mm/mm.h"

#define SETTLED (3 * BILLION) /* a file that changed more lately could change again with the same times */
#define PART (1UL << 20)
#define IDLE_SHARE 8 /* unmapped content is dropped when less than this part of memory is free */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* no other is taken under it */
static struct content {
    struct content *next;
    struct stat status;
    bool on_disk;
    struct memory_object *object;
} *all;

static bool is_same(const struct stat *one, const struct stat *other)
{
    return one->st_ino == other->st_ino && one->st_dev == other->st_dev && one->st_size == other->st_size &&
           !memcmp(&one->st_mtim, &other->st_mtim, sizeof one->st_mtim) &&
           !memcmp(&one->st_ctim, &other->st_ctim, sizeof one->st_ctim);
}

/* Gives the object that is known for a file. If there is none, FRESH becomes it. */
static struct memory_object *remembered(const struct stat *status, bool on_disk, struct memory_object *fresh)
{
    pthread_mutex_lock(&lock);
    struct content *content = all;
    while (content && !(content->on_disk == on_disk && is_same(&content->status, status)))
        content = content->next;
    if (!content && fresh) {
        content = allocate(sizeof *content);
        *content = (struct content){all, *status, on_disk, object_hold(fresh)};
        all = content;
    }
    struct memory_object *object = content ? object_hold(content->object) : NULL;
    pthread_mutex_unlock(&lock);
    object_put(fresh);
    return object;
}

void file_content_forget_idle(void)
{
    pthread_mutex_lock(&lock);
    for (struct content **slot = &all, *content; (content = *slot);) {
        if (content->on_disk || content->object->references > 1) {
            slot = &content->next;
            continue;
        }
        *slot = content->next;
        object_put(content->object);
        free(content);
    }
    pthread_mutex_unlock(&lock);
}

void file_content_trim(void)
{
    if (all && memory_free() < memory_total() / IDLE_SHARE)
        file_content_forget_idle();
}

char *file_name(struct task *task, struct file *file)
{
    char link[32], path[PATH_MAX] = "";
    struct local_file *local = local_find(file->host);
    if (file->image || local)
        return duplicate(file->image ? file->image->path : local->path ?: "");
    snprintf(link, sizeof link, "/proc/self/fd/%d", file->host);
    connection_call(task, &(struct host_call){.number = SYS_readlinkat, .trimmed = 3,
        .arg = {VALUE(AT_FDCWD), TEXT(link), OUTPUT(path, sizeof path - 1), VALUE(sizeof path - 1)}});
    return duplicate(path);
}

static long from_disk(struct task *task, struct file *file, struct memory_object **result)
{
    uint64_t size = file->status.st_size;
    if ((*result = object_hold(file->image->content) ?: remembered(&file->status, true, NULL)))
        return 0;
    void *mapping = size ? mmap(NULL, size, PROT_READ, MAP_PRIVATE, file->image->fd, 0) : NULL;
    if (mapping == MAP_FAILED)
        return -ENOMEM;
    struct memory_object *object = object_from_kernel(mapping, size);
    object->name = file_name(task, file);
    *result = remembered(&file->status, true, object);
    return 0;
}

/* Reads the pages of a range that the object lacks. Other processes may be doing the same. */
static long read_missing(struct task *task, struct file *file, struct memory_object *object, uint64_t start, uint64_t end)
{
    char *data = NULL;
    long got = 0;
    for (uint64_t size; got >= 0 && start < end; start += size ?: PAGE) {
        for (size = 0; start + size < end && size < PART && !object_find_page(object, start + size);)
            size += PAGE;
        if (!size)
            continue;
        if (end - start > memory_free()) {
            got = rank_refuse(task->rank, "private mmap of a file larger than the guest's free memory");
            break;
        }
        data = data ?: resize(NULL, LESSER(ROUND_UP(end, PAGE) - start, PART));
        if ((got = file_read_at(task, file, data, LESSER(size, end - start), start)) >= 0)
            memset(data + got, 0, size - got);
        for (uint64_t at = 0; got >= 0 && at < size; at += PAGE)
            object_add_page(object, start + at, memcpy(pages_allocate(), data + at, PAGE));
    }
    free(data);
    return LESSER(got, 0);
}

static bool has_settled(struct file *file, const struct stat *status)
{
    int64_t changed = status->st_ctim.tv_sec * BILLION + status->st_ctim.tv_nsec;
    return (file->flags & O_ACCMODE) == O_RDONLY && !is_local(file->host) && status->st_nlink &&
           clock_now() + clock_date_offset - changed > SETTLED && !filemap_exists(status);
}

long file_content(struct task *task, struct file *file, uint64_t offset, uint64_t size, bool as_opened,
                  struct memory_object **result)
{
    struct stat status = file->status;
    if (file->image)
        return from_disk(task, file, result);
    filemap_flush(task->rank, &file->status, offset, size, false);
    long error = as_opened ? 0 : HOST(task, SYS_fstat, VALUE(file->host), OUTPUT(&status, sizeof status));
    if (error)
        return error;
    bool is_kept = has_settled(file, &status);
    struct memory_object *object = is_kept ? remembered(&status, false, NULL) : NULL;
    if (!object) {
        file_content_trim();
        object = object_anonymous(LESSER((uint64_t)status.st_size, 1UL << 47));
        object->name = file_name(task, file);
        object = is_kept ? remembered(&status, false, object) : object;
    }
    if ((error = read_missing(task, file, object, offset, LESSER(offset + size, object->size))))
        object_put(object);
    *result = error ? NULL : object;
    return error;
}
