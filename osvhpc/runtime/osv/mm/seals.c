/* The host keeps a memfd's seals, but does not know that the guest has mapped the file. So the rules
 * between seals and mappings are kept here. */
#include "fs/local/local.h"
#include "mm/mm.h"

#define SEAL_FUTURE_WRITE 0x10 /* F_SEAL_FUTURE_WRITE, which older headers lack */
#define AGAINST_WRITING (F_SEAL_WRITE | SEAL_FUTURE_WRITE)

static long seals_of(struct task *task, struct file *file)
{
    return HOST(task, SYS_fcntl, VALUE(file->host), VALUE(F_GET_SEALS));
}

bool seals_forbid_writing(struct task *task, struct file *file)
{
    long seals = file->status.st_nlink || is_local(file->host) ? 0 : seals_of(task, file); /* a memfd has no name */
    return seals > 0 && seals & AGAINST_WRITING;
}

long seals_add(struct task *task, struct file *file, unsigned wanted)
{
    if (wanted & AGAINST_WRITING && (file->flags & O_ACCMODE) != O_RDONLY && filemap_is_writable(task->rank, &file->status)) {
        long seals = seals_of(task, file);
        if (seals >= 0 && !(seals & F_SEAL_SEAL)) /* the host would reject the stores that are written back later */
            return wanted & F_SEAL_WRITE ? -EBUSY : rank_refuse(task->rank, "F_SEAL_FUTURE_WRITE on a file that is mapped writable");
    }
    return HOST(task, SYS_fcntl, VALUE(file->host), VALUE(F_ADD_SEALS), VALUE(wanted));
}
