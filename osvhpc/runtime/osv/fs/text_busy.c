/* Linux lets a file be run or written, but not both at once: the later call fails with ETXTBSY. The
 * host does not know what runs in a guest, so the rule is kept here, among the guest's processes. */
#include <stdio.h>

#include "fs/local/local.h"
#include "sys/process.h"

/* Under process_lock. A process that is ending no longer counts: others may know of its end already. */
static struct writer {
    struct writer *next, **place;
    struct rank *rank;
    dev_t device;
    ino_t inode;
} *writers;

void writer_add(struct rank *rank, struct file *file)
{
    struct writer *writer = file->writer = allocate(sizeof *writer);
    pthread_mutex_lock(&process_lock);
    *writer = (struct writer){writers, &writers, rank, file->status.st_dev, file->status.st_ino};
    if (writers)
        writers->place = &writer->next;
    writers = writer;
    pthread_mutex_unlock(&process_lock);
}

void writer_remove(struct writer *writer)
{
    pthread_mutex_lock(&process_lock);
    if ((*writer->place = writer->next))
        writer->next->place = writer->place;
    pthread_mutex_unlock(&process_lock);
    free(writer);
}

bool has_writer(const struct file *file)
{
    pthread_mutex_lock(&process_lock);
    struct writer *each = is_local(file->host) ? NULL : writers;
    while (each && (each->inode != file->status.st_ino || each->device != file->status.st_dev || each->rank->ending))
        each = each->next;
    pthread_mutex_unlock(&process_lock);
    return each;
}

void running_set(struct rank *rank, const struct stat *status)
{
    pthread_mutex_lock(&process_lock);
    rank->executable.status = *status;
    snprintf(rank->executable.name, sizeof rank->executable.name, "%s", last_part(rank->program));
    pthread_mutex_unlock(&process_lock);
}

/* The host may give a removed program's inode to a new file, which then has another date. */
static bool is_same_file(const struct stat *one, const struct stat *other)
{
    return one->st_ino == other->st_ino && one->st_dev == other->st_dev && one->st_size == other->st_size &&
           !memcmp(&one->st_mtim, &other->st_mtim, sizeof one->st_mtim);
}

/* By STATUS or, if that is NULL, by NAME. */
static bool any_runs(const struct stat *status, const char *name)
{
    pthread_mutex_lock(&process_lock);
    struct rank *each = processes;
    while (each && (each->ending || (status ? !is_same_file(&each->executable.status, status)
                                            : strcmp(each->executable.name, name) != 0)))
        each = each->next;
    pthread_mutex_unlock(&process_lock);
    return each;
}

bool is_running(const struct stat *status)
{
    return S_ISREG(status->st_mode) && any_runs(status, "");
}

bool may_be_running(const char *path)
{
    return any_runs(NULL, last_part(path));
}
