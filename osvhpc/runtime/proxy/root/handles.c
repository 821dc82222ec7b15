/* An open node is an empty memfd whose name has the node's number. The kernel then keeps its offset
 * and flags, and shares them over dup and fork, so the proxy needs no table of its own. */
#include <dirent.h>
#include <stddef.h>
#include <stdio.h>

#include "root.h"

#define NAME "osvhpc-root:"
#define MARK F_SEAL_SHRINK /* a quick way to tell a handle from nearly all other descriptors */
#define CLOSE_ON_EXEC_AND_SEALING 3
#define CHUNK (64 << 10)

static int reopen(int fd, int flags)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return open(link, flags);
}

long handle_open(long node, int flags)
{
    char name[32];
    snprintf(name, sizeof name, NAME "%ld", node);
    int writable = syscall(SYS_memfd_create, name, CLOSE_ON_EXEC_AND_SEALING);
    if (writable < 0)
        return -errno;
    int fd = fcntl(writable, F_ADD_SEALS, MARK) ?: reopen(writable, flags & (O_CLOEXEC | O_NONBLOCK));
    long result = fd < 0 ? -errno : fd;
    close(writable);
    return result;
}

long handle_node_of_link(const char *target)
{
    uint64_t node;
    return parse_number(after(target, "/memfd:" NAME), &node) && node < entry_count + bind_count ? (long)node : ON_HOST;
}

long handle_node(int fd)
{
    char link[32], target[64] = "";
    if (fcntl(fd, F_GET_SEALS) != MARK)
        return ON_HOST;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, target, sizeof target - 1) < 0 ? ON_HOST : handle_node_of_link(target);
}

/* For a call such as sendfile, in which the kernel reads the descriptor itself. */
long handle_fill(int fd, long node)
{
    struct entry entry = node_entry(node);
    off_t at = 0;
    struct stat status;
    if (!S_ISREG(entry.mode))
        return -EINVAL;
    if (fstat(fd, &status) || (uint64_t)(at = status.st_size) >= entry.size)
        return 0;
    int writable = reopen(fd, O_WRONLY | O_CLOEXEC);
    if (writable < 0)
        return -errno;
    if (handle_node(writable) != node) { /* the guest has meanwhile given FD's number to another file */
        close(writable);
        return -EBADF;
    }
    char *data = allocate(CHUNK);
    long size;
    while ((size = entry_read(&entry, data, CHUNK, at)) > 0 && pwrite(writable, data, size, at) == size)
        at += size;
    free(data);
    close(writable);
    return size > 0 ? -ENOMEM : size;
}

long handle_read(int fd, long node, void *to, uint64_t size, int64_t offset)
{
    struct entry entry = node_entry(node);
    if (!S_ISREG(entry.mode))
        return S_ISDIR(entry.mode) ? -EISDIR : -EBADF;
    if (offset >= 0)
        return entry_read(&entry, to, size, offset);
    /* Moving first gives each of two readers a range of its own. */
    off_t end = lseek(fd, size = LESSER(size, INT_MAX), SEEK_CUR);
    if (end < 0)
        return -EINVAL;
    long done = entry_read(&entry, to, size, end - size);
    if (done < (long)size)
        lseek(fd, GREATER(done, 0) - (long)size, SEEK_CUR);
    return done;
}

long handle_seek(int fd, long node, int64_t offset, int whence)
{
    uint64_t size = node_entry(node).size;
    if ((whence == SEEK_DATA || whence == SEEK_HOLE) && (uint64_t)offset >= size)
        return -ENXIO;
    if (whence == SEEK_END || whence == SEEK_HOLE)
        offset = whence == SEEK_END ? size + offset : size;
    off_t result = lseek(fd, offset, whence >= SEEK_END && whence <= SEEK_HOLE ? SEEK_SET : whence);
    return result < 0 ? -errno : result;
}

struct item_of_listing {
    char name[NAME_MAX + 1]; /* empty if there is nothing to list at this position */
    uint64_t inode;
    mode_t mode;
};

static const char *bound_name_in(const char *folder, const struct bind *bind)
{
    const char *name = after(after(bind->path, folder) ?: "", "/");
    return name && !strchr(name, '/') && strlen(name) <= NAME_MAX ? name : NULL;
}

/* A folder's positions are the two dots, all the binds, and then its entries. False past the end. */
static bool item_at(const char *folder, uint32_t first, uint64_t position, struct item_of_listing *item)
{
    char path[PATH_MAX], unused[PATH_MAX];
    struct stat status;
    size_t size;
    long node;
    *item->name = 0;
    if (position < 2) {
        strcpy(item->name, position ? ".." : ".");
        strcpy(path, folder);
        if (position)
            *(strrchr(path, '/') ?: path) = 0;
        node = GREATER(node_at(path, unused), 0);
    } else if (position - 2 < bind_count) {
        const struct bind *bind = &binds[position - 2];
        if (!bound_name_in(folder, bind) || (bind->source && lstat(bind->source, &status)))
            return true;
        strcpy(item->name, bound_name_in(folder, bind));
        if (bind->source)
            return item->inode = status.st_ino, item->mode = status.st_mode, true;
        node = entry_count + (bind - binds);
    } else {
        node = LESSER(first + (position - 2 - bind_count), entry_count);
        const char *name = entry_name_in(folder, node, &size);
        if (!name)
            return false;
        *(char *)mempcpy(item->name, name, size) = 0;
        for (const struct bind *bind = binds; bind < binds + bind_count; bind++)
            if (!strcmp(bound_name_in(folder, bind) ?: "", item->name))
                *item->name = 0;
    }
    item->inode = node_entry(node).inode;
    item->mode = node_entry(node).mode;
    return true;
}

long handle_list(int fd, long node, char *to, size_t size, bool is_64)
{
    char folder[PATH_MAX];
    struct item_of_listing item;
    size_t done = 0;
    if (!S_ISDIR(node_entry(node).mode))
        return -ENOTDIR;
    node_path(node, folder);
    off_t position = lseek(fd, 0, SEEK_CUR);
    for (uint32_t first = entry_first_child(folder); item_at(folder, first, position, &item); position++) {
        if (!*item.name)
            continue;
        struct dirent64 record = {item.inode, position + 1, 0, IFTODT(item.mode), ""};
        record.d_reclen = (offsetof(struct dirent64, d_name) + strlen(item.name) + 8) & ~7;
        if (record.d_reclen > size - done && !done)
            return -EINVAL;
        if (record.d_reclen > size - done)
            break;
        char *bytes = (char *)&record; /* the older call has the type last, and the name in its place */
        strcpy(bytes + offsetof(struct dirent64, d_type) + is_64, item.name);
        if (!is_64)
            bytes[record.d_reclen - 1] = IFTODT(item.mode);
        memcpy(to + done, bytes, record.d_reclen);
        done += record.d_reclen;
    }
    lseek(fd, position, SEEK_SET);
    return done;
}
