/* OSv cannot reach the host's files, so the rank proxy reads and writes them. A write returns once
 * the host has the data, so a crash of the guest loses none. */
#include <sys/uio.h>
#include <unistd.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"
#include "net/stream.h"
#include "routes.h"

#define LARGEST_TRANSFER 0x7ffff000UL /* Linux's own limit */

/* Gives how many bytes there are at *FROM. OSv aborts on a page fault inside pread, hence BUFFER. */
static long image_bytes(const struct image_file *image, uint64_t offset, size_t size, char *buffer, const char **from)
{
    if (!image->content)
        return pread(image->fd, (void *)(*from = buffer), size, offset);
    if (offset >= image->size)
        return 0;
    *from = (char *)pages_virtual(object_page(image->content, offset)) + offset % PAGE;
    return LESSER(LESSER(size, PAGE - offset % PAGE), image->size - offset);
}

static long read_image(struct task *task, struct file *file, char *to, size_t size, uint64_t offset)
{
    char block[16384];
    const char *from;
    size_t done = 0;
    bool in_rank = is_rank_address(to);
    for (long got; done < size; done += got) {
        if ((got = image_bytes(file->image, offset + done, LESSER(size - done, sizeof block), block, &from)) <= 0)
            return got < 0 ? -EIO : (long)done;
        if (!in_rank)
            memcpy(to + done, from, got);
        else if (copy_out(task, (uint64_t)to + done, from, got))
            return done ? (long)done : -EFAULT;
    }
    return done;
}

/* Large transfers go in parts. A read of a pipe or socket stops after the first part, since the
 * next might wait. */
static long exchange(struct task *task, struct file *file, char *data, size_t size, long offset, bool out)
{
    bool in_rank = is_rank_address(data);
    int number = offset == AT_POSITION ? (out ? SYS_write : SYS_read) : (out ? SYS_pwrite64 : SYS_pread64);
    size_t done = 0, part;
    long got;
    do {
        part = size - done;
        if (bounce_exchange(task, file, data + done, &part, offset == AT_POSITION ? offset : offset + (long)done, out, &got)) {
            done += GREATER(got, 0);
            continue;
        }
        part = LESSER(part, WIRE_MAX_DATA);
        if (out && in_rank && !rank_owns(task->rank, (uint64_t)data + done, part, PROT_READ))
            return done ? (long)done : -EFAULT;
        struct host_argument buffer = {0, data + done, data + done, out ? part : 0, out ? 0 : part, in_rank};
        got = host_call(task, &(struct host_call){
            .number = number, .flags = file_blocks(file) ? CALL_BLOCKS : 0, .trimmed = 2,
            .arg = {VALUE(file->host), buffer, VALUE(part), VALUE(offset + done)}});
        done += GREATER(got, 0);
    } while (got == (long)part && done < size &&
             (out || !file_can_wait(file) || S_ISCHR(file->status.st_mode)));
    if (got == -EPIPE)
        signal_raise(task, SIGPIPE);
    return done ? (long)done : got;
}

long file_read_at(struct task *task, struct file *file, void *to, size_t size, uint64_t offset)
{
    return file->image ? read_image(task, file, to, size, offset) : exchange(task, file, to, size, offset, false);
}

static long position_of(struct task *task, struct file *file, long offset)
{
    return offset == AT_POSITION ? HOST(task, SYS_lseek, VALUE(file->host), VALUE(0), VALUE(SEEK_CUR)) : offset;
}

/* An append may land elsewhere than START, but then only past what the guest has cached. */
static long exchange_mapped(struct task *task, struct file *file, char *data, size_t size, long offset, bool out)
{
    long start = position_of(task, file, offset);
    if (start < 0)
        return start;
    filemap_flush(task->rank, &file->status, start, size, out);
    long result = exchange(task, file, data, size, offset, out);
    if (!out || result <= 0)
        return result;
    long end = position_of(task, file, offset); /* another thread may have used the descriptor too */
    return filemap_reload(task->rank, &file->status, start, GREATER(end - start, result)) ?: result;
}

long file_transfer(struct task *task, struct file *file, char *data, size_t size, long offset, bool out)
{
    long result;
    if (file->kind == FILE_EVENTFD)
        return eventfd_transfer(task, file, data, size, out);
    if (file->kind == FILE_OBJECT && !out)
        return object_read(task, file, data, size, is_rank_address(data));
    if (file->kind == FILE_OBJECT)
        return object_write(task, file, data, size);
    if (file->kind != FILE_HOST)
        return -EINVAL;
    file->changes++;
    if (file->image && !out) {
        result = read_image(task, file, data, size, offset == AT_POSITION ? file->image_offset : offset);
        file->image_offset += offset == AT_POSITION ? GREATER(result, 0) : 0;
        return result;
    }
    return (filemap_exists(&file->status) ? exchange_mapped : exchange)(task, file, data, size, offset, out);
}

void file_count(struct rank *rank, const struct file *file, long bytes, bool out)
{
    struct rank_record *record = rank->record;
    if (bytes > 0 && S_ISREG(file->status.st_mode))
        *(out ? &record->written_bytes : &record->read_bytes) += bytes;
    else if (bytes > 0 && S_ISSOCK(file->status.st_mode))
        *(out ? &record->sent_bytes : &record->received_bytes) += bytes;
}

static long transfer_plain(struct task *task, const uint64_t *arg, long offset, bool out)
{
    struct file *file = file_get(task, arg[0]);
    size_t size = LESSER(arg[2], LARGEST_TRANSFER);
    if (!file)
        return -EBADF;
    long result;
    if (offset == AT_POSITION && stream_shortcut(task, file, arg[1], size, false, out, &result))
        return result;
    if (!region_allows(task->rank, arg[1], size, out ? PROT_READ : PROT_WRITE))
        return -EFAULT;
    result = file_transfer(task, file, (char *)arg[1], size, offset, out);
    file_count(task->rank, file, result, out);
    return result;
}

long vector_size(struct task *task, uint64_t vector, uint64_t count)
{
    uint64_t total = 0;
    if (count > IOV_MAX)
        return -EINVAL;
    for (struct iovec part; count--; vector += sizeof part) {
        if (copy_in(task, &part, vector, sizeof part))
            return -EFAULT;
        if ((long)part.iov_len < 0)
            return -EINVAL;
        total += LESSER(part.iov_len, LARGEST_TRANSFER);
    }
    return LESSER(total, LARGEST_TRANSFER);
}

long vector_copy(struct task *task, uint64_t vector, uint64_t count, size_t skip, char *data,
                 size_t size, bool from_rank)
{
    for (struct iovec part; size && count--; vector += sizeof part) {
        if (copy_in(task, &part, vector, sizeof part))
            return -EFAULT;
        size_t passed = LESSER(skip, part.iov_len), taken = LESSER(part.iov_len - passed, size);
        uint64_t address = (uint64_t)part.iov_base + passed;
        if (from_rank ? copy_in(task, data, address, taken) : copy_out(task, address, data, taken))
            return -EFAULT;
        skip -= passed;
        data += taken;
        size -= taken;
    }
    return 0;
}

static long transfer_vector(struct task *task, const uint64_t *arg, long offset, bool out)
{
    struct file *file = file_get(task, arg[0]);
    long done = 0, part, got;
    if (file && offset == AT_POSITION && stream_shortcut(task, file, arg[1], arg[2], true, out, &got))
        return got;
    long size = file ? vector_size(task, arg[1], arg[2]) : -EBADF;
    if (size < 0)
        return size;
    char *data = resize(NULL, LESSER(size, WIRE_MAX_DATA));
    do {
        part = LESSER(size - done, WIRE_MAX_DATA);
        got = out ? vector_copy(task, arg[1], arg[2], done, data, part, true) : 0;
        got = got ?: file_transfer(task, file, data, part, offset == AT_POSITION ? offset : offset + done, out);
        if (!out && got > 0)
            got = vector_copy(task, arg[1], arg[2], done, data, got, false) ?: got;
        done += GREATER(got, 0);
    } while (got == part && done < size && (out || !file_blocks(file)));
    free(data);
    file_count(task->rank, file, done, out);
    return done ?: got;
}

#define TRANSFER(name, how, positioned, out)                                                  \
    long syscall_##name(struct task *task, const uint64_t *arg)                               \
    {                                                                                         \
        long offset = positioned ? (long)arg[3] : AT_POSITION;                                \
        return positioned && offset < 0 ? -EINVAL : how(task, arg, offset, out);              \
    }
TRANSFER(read, transfer_plain, false, false)
TRANSFER(write, transfer_plain, false, true)
TRANSFER(pread64, transfer_plain, true, false)
TRANSFER(pwrite64, transfer_plain, true, true)
TRANSFER(readv, transfer_vector, false, false)
TRANSFER(writev, transfer_vector, false, true)
TRANSFER(preadv, transfer_vector, true, false)
TRANSFER(pwritev, transfer_vector, true, true)

/* The flags that are not served give EOPNOTSUPP, as they do on some of Linux's file systems. */
long syscall_preadv2(struct task *task, const uint64_t *arg)
{
    enum { HIGH_PRIORITY = 1, SYNC_DATA = 2, SYNC_ALL = 4 }; /* RWF_*, which older headers lack */
    bool out = task->syscall == SYS_pwritev2;
    if ((long)arg[3] < AT_POSITION)
        return -EINVAL;
    if ((int)arg[5] & ~(HIGH_PRIORITY | SYNC_DATA | SYNC_ALL))
        return -EOPNOTSUPP;
    long done = transfer_vector(task, arg, arg[3], out);
    long error = out && done > 0 && arg[5] & (SYNC_DATA | SYNC_ALL) ? forward(task, SYS_fsync, arg) : 0;
    return error && error != -EINVAL ? error : done; /* a pipe has nothing to sync */
}

SAME_SYSCALL(pwritev2, preadv2);
