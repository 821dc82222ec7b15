/* On Linux a child shares its parent's open files. Here it gets copies of the runtime's records, and
 * shares what is behind them: the host's open file, or an object in the guest. */
#include "fs/local/local.h"

struct file *file_inherit(struct inheritance *files, struct file *file)
{
    if (!file)
        return NULL;
    if (file->copy) {
        file->copy->references++;
        return file->copy;
    }
    struct file *copy = allocate(sizeof *copy);
    *copy = *file;
    copy->references = 1;
    copy->watched = 0;
    copy->locked = false;
    copy->interests = NULL;
    copy->options = (struct buffer){0};
    if (file->writer)
        writer_add(files->child, copy);
    if (file->options.size)
        buffer_add(&copy->options, file->options.data, file->options.size);
    if (file->kind == FILE_OBJECT && file->operations->hold)
        file->operations->hold(copy);
    else if (file->kind == FILE_EVENTFD)
        copy->counter->references++;
    else if (is_local(file->host))
        local_share(local_find(file->host));
    file->copy = copy;
    file->references++; /* another thread must not close it before the proxy has forked */
    buffer_add(&files->originals, &file, sizeof file);
    return copy;
}

void descriptors_inherit(struct inheritance *files, struct rank *parent)
{
    for (unsigned fd = parent->descriptor_count; fd--;)
        if (parent->descriptors[fd].file)
            descriptor_set(files->child, fd, file_inherit(files, parent->descriptors[fd].file),
                           parent->descriptors[fd].close_on_exec);
    epolls_inherit(files->child, parent);
}

/* The child's proxy has also inherited what other threads were opening, and the files of mappings
 * that the child lacks. */
static void close_the_rest(struct connection *connection, struct file **first, struct file **end)
{
    struct buffer kept = {0};
    for (struct file **each = first; each < end; each++)
        if ((*each)->copy->host >= 0 && !is_local((*each)->copy->host))
            buffer_add(&kept, &(*each)->copy->host, sizeof(int));
    host_tell(connection, &(struct host_call){.number = CALL_KEEP, .arg = {INPUT(kept.data, kept.size)}});
    buffer_free(&kept);
}

void inheritance_end(struct inheritance *files, struct task *parent)
{
    struct file **first = (void *)files->originals.data, **end = first + files->originals.size / sizeof *first;
    if (files->child->connection && connection_has_proxy(files->child->connection))
        close_the_rest(files->child->connection, first, end);
    for (struct file **each = first; each < end; each++)
        (*each)->copy = NULL;
    for (struct file **each = first; each < end; each++)
        file_drop(parent, *each);
    buffer_free(&files->originals);
}
