/* The guest's disk holds copies of the program and its libraries, which OSv can map on demand and
 * share between ranks. A copy is used only for a host file that is still the very one copied. */
#include "compat/rofs.h"
#include "fs/file.h"
#include "mm/mm.h"

#define COPIES "/host"
#define INDEX_PATH "/osvhpc/index" /* "inode size mtime ctime path", each ended by a NUL */

static struct image_file *_Atomic files;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void image_add(const char *root)
{
    struct buffer name = {0}, index = {0}; /* the index is kept: the paths point into it */
    buffer_print(&name, "%s" INDEX_PATH, root);
    if (!buffer_read_file(&index, name.data))
        die("cannot read %s", name.data);
    const struct rofs *disk = rofs_mounted_at(*root ? root : "/");
    struct image_file *_Atomic *last = &files; /* an earlier disk's copy is in memory already */
    while (*last)
        last = &(*last)->next;
    for (const char *text = index.data; text < index.data + index.size; text += strlen(text) + 1) {
        uint64_t field[4];
        if (!(text = parse_numbers(text, field, COUNT(field))))
            die("%s is damaged", name.data);
        struct image_file *file = allocate(sizeof *file);
        *file = (struct image_file){field[0], field[1], field[2], field[3], text, .root = root, .disk = disk};
        *last = file;
        last = &file->next;
    }
    buffer_free(&name);
}

void image_start(void)
{
    image_add("");
}

static uint64_t stamp(struct timespec time)
{
    return time.tv_sec * BILLION + time.tv_nsec;
}

static struct memory_object *find_content(const struct image_file *file)
{
    struct buffer copy = {0};
    struct rofs_extent extent;
    buffer_print(&copy, "%s" COPIES "%s", file->root, file->path);
    struct memory_object *content = rofs_find(file->disk, copy.data, &extent) ? object_on_disk(&extent, file->size) : NULL;
    buffer_free(&copy);
    if (content)
        content->name = duplicate(file->path);
    return content;
}

const struct image_file *image_find(const struct stat *status)
{
    for (struct image_file *file = files; file; file = file->next) {
        if (file->inode != status->st_ino || file->size != (uint64_t)status->st_size ||
            file->modified != stamp(status->st_mtim) || file->changed != stamp(status->st_ctim))
            continue;
        pthread_mutex_lock(&lock);
        file->content = file->content ?: find_content(file);
        pthread_mutex_unlock(&lock);
        return file->content ? file : NULL;
    }
    return NULL;
}
