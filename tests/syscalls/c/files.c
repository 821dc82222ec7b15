/* Checks of arguments in the calls on files and memory. */
#include "case.h"

#include <dlfcn.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/stat.h>

CASE(a_negative_offset_is_not_the_current_one)
{
    int fd = open("offsets", O_RDWR | O_CREAT, 0644);
    char byte;
    TRY(pwrite(fd, "x", 1, -1)), TRY(pread(fd, &byte, 1, -1));
    close(fd), unlink("offsets");
}

CASE(closing_any_descriptor_of_a_file_gives_up_its_record_locks)
{
    int locker = open("locked", O_RDWR | O_CREAT, 0644), other = open("locked", O_RDONLY);
    struct flock range = {.l_type = F_WRLCK};
    TRY(fcntl(locker, F_SETLK, &range));
    close(dup(other));
    TRY(fcntl(other, F_OFD_GETLK, &range));
    puts(range.l_type == F_UNLCK ? "free" : "held");
    close(locker), close(other), unlink("locked");
}

CASE(a_file_about_the_hardware_has_no_other_name)
{
    TRY(link("/proc/cpuinfo", "cpus")), TRY(rename("/sys/devices/system/cpu/online", "cpus"));
}

CASE(a_signal_for_a_change_comes_before_its_call_returns)
{
    int folder = open(".", O_RDONLY), late = 0;
    catch_signal(SIGIO);
    for (int turn = 1; turn <= 20; turn++) /* a kernel may lack F_NOTIFY */
        late += !fcntl(folder, F_NOTIFY, DN_CREATE) && !mkdir("new", 0700) && signals_caught != turn, rmdir("new");
    SHOW(late), close(folder);
}

CASE(waits_check_their_mask_and_timeout)
{
    struct timespec none = {0}, malformed = {0, 1000 * MILLISECOND};
    struct epoll_event event;
    int epoll = epoll_create1(0);
    TRY(syscall(SYS_ppoll, NULL, 0, &none, only(SIGUSR1), 4));
    TRY(syscall(SYS_epoll_pwait, epoll, &event, 1, 0, only(SIGUSR1), 4));
    TRY(syscall(SYS_pselect6, 0, NULL, NULL, NULL, &none, ((long[]){(long)only(SIGUSR1), 4})));
    TRY(syscall(SYS_pselect6, 0, NULL, NULL, NULL, &malformed, NULL));
    close(epoll);
}

CASE(locked_memory_cannot_be_dropped)
{
    char *page = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(page + 4096, 4096);
    TRY(mlock(page + 4096, 1)), TRY(munlock(page + 4096, 1)), TRY(mlockall(0));
    TRY(mlock(page, 1)), TRY(madvise(page, 1, MADV_DONTNEED)), TRY(msync(page, 1, MS_INVALIDATE));
    TRY(munlock(page, 1)), TRY(madvise(page, 1, MADV_DONTNEED));
    munmap(page, 4096);
}

/* An OSv guest has it on its own disk. */
CASE(a_library_is_the_same_read_and_mapped)
{
    Dl_info library;
    struct stat status;
    dladdr((void *)strerror, &library);
    int fd = open(library.dli_fname, O_RDONLY);
    fstat(fd, &status);
    const char *mapped = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    char part[5003];
    long done = 0, differing = 0, in_tail = 0;
    unsigned hash = 0;
    for (long got; (got = read(fd, part, sizeof part)) > 0; done += got)
        differing += memcmp(part, mapped + done, got) != 0;
    for (long at = 0; at < done; at++)
        hash = hash * 31 + mapped[at];
    for (long at = done; at % 4096; at++)
        in_tail |= mapped[at];
    CHECK(done == status.st_size && !differing && !in_tail);
    SHOW(hash), SHOW(pread(fd, part, sizeof part, done - 1)), SHOW(pread(fd, part, sizeof part, done + 1));
    munmap((void *)mapped, status.st_size), close(fd);
}
