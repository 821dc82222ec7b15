/* The guest knows the host's descriptors by their own numbers, and may name only those that it
 * inherited or opened. The proxy's own have high numbers, and are closed on exec. */
#include <dirent.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "proxy.h"

#define OWN_DESCRIPTORS 24
#define USUAL_LIMIT 1024 /* higher numbers would make the kernel's table larger */

static bool *given;
static size_t given_count;

void descriptor_give(int fd)
{
    pthread_mutex_lock(&lock);
    if ((size_t)fd >= given_count) {
        size_t count = 2 * (size_t)fd + 64;
        given = resize(given, count);
        memset(given + given_count, 0, count - given_count);
        given_count = count;
    }
    given[fd] = true;
    pthread_mutex_unlock(&lock);
}

static bool look_up(int fd, bool take)
{
    pthread_mutex_lock(&lock);
    bool found = (size_t)fd < given_count && given[fd];
    if (found && take)
        given[fd] = false;
    pthread_mutex_unlock(&lock);
    return found;
}

bool descriptor_take(int fd)
{
    return look_up(fd, true);
}

bool descriptor_is_guests(int fd)
{
    return look_up(fd, false);
}

/* One is taken from the guest before it is closed, so under the lock its number keeps its file. */
long descriptor_pin(int fd, int *status_flags)
{
    char link[32];
    long pinned = -ENOENT;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    pthread_mutex_lock(&lock);
    if ((size_t)fd < given_count && given[fd]) {
        *status_flags = fcntl(fd, F_GETFL);
        if ((pinned = open(link, O_PATH | O_CLOEXEC)) < 0)
            pinned = -errno;
    }
    pthread_mutex_unlock(&lock);
    return pinned;
}

int descriptor_next(int after)
{
    pthread_mutex_lock(&lock);
    size_t fd = after + 1;
    while (fd < given_count && !given[fd])
        fd++;
    int found = fd < given_count ? (int)fd : -1;
    pthread_mutex_unlock(&lock);
    return found;
}

void descriptors_inherit(void)
{
    DIR *listing = opendir("/proc/self/fd");
    if (!listing)
        proxy_fail("mount /proc", "cannot list /proc/self/fd: %s", strerror(errno));
    for (struct dirent *entry; (entry = readdir(listing));)
        if (*entry->d_name != '.' && !fcntl(atoi(entry->d_name), F_GETFD))
            descriptor_give(atoi(entry->d_name));
    closedir(listing);
}

int descriptor_set_aside(int fd)
{
    struct rlimit files;
    if (fd < 0 || getrlimit(RLIMIT_NOFILE, &files))
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, (int)LESSER(files.rlim_cur, USUAL_LIMIT) - OWN_DESCRIPTORS);
    if (moved < 0) {
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        return fd;
    }
    close(fd);
    return moved;
}

bool descriptor_send(int socket, uint32_t number, int fd)
{
    union {
        struct cmsghdr head;
        char room[CMSG_SPACE(sizeof(int))];
    } rights = {.head = {CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){&number, sizeof number}, .msg_iovlen = 1,
                             .msg_control = &rights, .msg_controllen = sizeof rights};
    memcpy(CMSG_DATA(&rights.head), &fd, sizeof fd);
    return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) >= 0;
}
