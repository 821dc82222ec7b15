/* Files that cannot be written for now: running programs, and sealed memfds. */
#include "case.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/wait.h>

#define PAGE 4096

/* Gives the copy, still open for writing. */
static int copy_cat(void)
{
    int from = open("/bin/cat", O_RDONLY), to = open("cat", O_WRONLY | O_CREAT | O_CLOEXEC, 0755);
    while (sendfile(to, from, NULL, 1 << 20) > 0)
        continue;
    close(from);
    return to;
}

CASE(a_file_is_either_run_or_written)
{
    int writer = copy_cat(), input[2], output[2], child;
    char *argv[] = {"cat", NULL}, byte;
    posix_spawn_file_actions_t actions;
    CHECK(!pipe2(input, O_CLOEXEC) && !pipe2(output, O_CLOEXEC));
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, input[0], 0), posix_spawn_file_actions_adddup2(&actions, output[1], 1);
    TRY(execv("cat", argv));
    close(writer);
    SHOW(posix_spawn(&child, "cat", &actions, NULL, argv, environ));
    SHOW(write(input[1], "x", 1)), SHOW(read(output[0], &byte, 1));
    TRY(open("cat", O_WRONLY)), TRY(creat("cat", 0755)), TRY(truncate("cat", 0)), TRY(close(open("cat", O_RDONLY)));
    TRY(unlink("cat")), TRY(close(copy_cat())); /* as a linker does it */
    close(input[1]), waitpid(child, NULL, 0);
    TRY(truncate("cat", 0));
    close(input[0]), close(output[0]), close(output[1]), unlink("cat"), posix_spawn_file_actions_destroy(&actions);
}

CASE(a_seal_and_a_writable_mapping_exclude_each_other)
{
    int fd = memfd_create("sealed", MFD_ALLOW_SEALING);
    TRY(ftruncate(fd, PAGE));
    char *page = mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, fd, 0);
    *page = 7, TRY(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE));
    munmap(page, PAGE), TRY(fcntl(fd, F_ADD_SEALS, F_SEAL_WRITE));
    TRY(mmap(NULL, PAGE, PROT_WRITE, MAP_SHARED, fd, 0));
    page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, fd, 0); /* before Linux 6.7, this fails too */
    CHECK(page == MAP_FAILED || (mprotect(page, PAGE, PROT_WRITE) && errno == EACCES && !munmap(page, PAGE)));
    page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE, fd, 0);
    SHOW(++*page), munmap(page, PAGE), close(fd);
}
