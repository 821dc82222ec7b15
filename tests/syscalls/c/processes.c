/* fork, execve, waiting, groups, and what processes share. */
#include "case.h"

#include <poll.h>
#include <semaphore.h>
#include <spawn.h>
#include <sys/eventfd.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define PAGE 4096
#define WRITABLE (PROT_READ | PROT_WRITE)

/* Runs the statements in a child, which then exits with 0. Gives its pid. */
#define IN_CHILD(...) ({ fflush(stdout); pid_t pid_ = fork(); if (!pid_) { __VA_ARGS__; fflush(stdout); _exit(0); } pid_; })

static int status_of(pid_t pid)
{
    int status = -1;
    while (waitpid(pid, &status, 0) < 0 && errno == EINTR)
        continue;
    return status & ~0x80; /* whether a core was dumped depends on the machine */
}

static void write_file(const char *name, const char *text, mode_t mode)
{
    int fd = open(name, O_WRONLY | O_CREAT | O_TRUNC, mode);
    CHECK(write(fd, text, strlen(text)) == (long)strlen(text));
    close(fd);
}

CASE(a_child_has_a_copy_of_private_memory)
{
    size_t size = 6 << 20;
    char *large = mmap(NULL, size, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), byte;
    static int data = 1;
    int go[2];
    memset(large, 7, size);
    CHECK(!pipe(go));
    pid_t parent = getpid(), pid = IN_CHILD(
        CHECK(read(go[0], &byte, 1) == 1), CHECK(getppid() == parent), CHECK(own_tid() == getpid());
        SHOW(data), SHOW(large[size / 2]), SHOW(large[size / 2 + PAGE]);
        data = large[size / 2 + PAGE] = 3;
        CHECK(read(go[0], large, 1) == 1), SHOW(large[0]));
    data = large[size / 2] = 2;
    SHOW(write(go[1], "ab", 2) + status_of(pid));
    SHOW(data), SHOW(large[0]), SHOW(large[size / 2]), SHOW(large[size / 2 + PAGE]);
    munmap(large, size), close(go[0]), close(go[1]);
}

CASE(advice_keeps_memory_from_a_child)
{
    char *pages = mmap(NULL, 2 * PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pages[0] = pages[PAGE] = 5;
    TRY(madvise(pages, PAGE, MADV_WIPEONFORK)), TRY(madvise(pages + PAGE, PAGE, MADV_DONTFORK));
    SHOW(status_of(IN_CHILD(SHOW(pages[0]), TRY(msync(pages + PAGE, PAGE, MS_ASYNC)))));
    munmap(pages, 2 * PAGE);
}

CASE(processes_share_memory_and_its_futexes)
{
    int fd = open("shared", O_RDWR | O_CREAT, 0644), seen = 0;
    CHECK(!ftruncate(fd, PAGE));
    for (int with_file = 0; with_file < 2; with_file++) {
        struct { int value; sem_t there, back; } *shared =
            mmap(NULL, PAGE, WRITABLE, MAP_SHARED | (with_file ? 0 : MAP_ANONYMOUS), with_file ? fd : -1, 0);
        sem_init(&shared->there, 1, 0), sem_init(&shared->back, 1, 0);
        pid_t pid = IN_CHILD(for (int i = 0; i < 20; i++) sem_wait(&shared->there), shared->value++, sem_post(&shared->back));
        for (int i = 0; i < 20; i++)
            shared->value++, sem_post(&shared->there), sem_wait(&shared->back);
        SHOW(status_of(pid)), SHOW(shared->value);
        munmap(shared, PAGE);
    }
    SHOW(pread(fd, &seen, sizeof seen, 0)), SHOW(seen);
    close(fd), unlink("shared");
}

CASE(a_child_shares_open_files_but_not_locks_or_the_folder)
{
    int fd = open("file", O_RDWR | O_CREAT, 0644), counter = eventfd(0, 0);
    struct flock lock = {.l_type = F_WRLCK};
    eventfd_t count;
    SHOW(status_of(IN_CHILD(TRY(write(fd, "abc", 3)), TRY(fcntl(fd, F_SETLK, &lock)), TRY(chdir("/")), umask(0))));
    SHOW(lseek(fd, 0, SEEK_CUR)), TRY(fcntl(fd, F_SETLK, &lock)), TRY(access("file", F_OK));
    SHOW(status_of(IN_CHILD(TRY(fcntl(fd, F_SETLK, &lock)))));
    pid_t pid = IN_CHILD(usleep(10000), eventfd_write(counter, 9));
    TRY(eventfd_read(counter, &count)), SHOW(count), SHOW(status_of(pid));
    close(fd), close(counter), unlink("file");
}

CASE(waiting_tells_how_a_child_ended)
{
    siginfo_t info;
    int status;
    TRY(wait(NULL)), TRY(waitpid(-1, NULL, 0x100));
    SHOW(status_of(IN_CHILD(_exit(259)))), SHOW(status_of(IN_CHILD(raise(SIGTERM))));
    SHOW(status_of(IN_CHILD(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}), *(volatile int *)8 = 0)));
    catch_signal(SIGCHLD);
    sigprocmask(SIG_BLOCK, only(SIGCHLD), NULL);
    pid_t pid = IN_CHILD(for (;;) pause());
    SHOW(waitpid(pid, &status, WNOHANG)), TRY(kill(pid, SIGSTOP));
    CHECK(waitpid(pid, &status, WUNTRACED) == pid), SHOW(status), TRY(kill(pid, SIGCONT));
    CHECK(waitpid(pid, &status, WCONTINUED) == pid), SHOW(status), TRY(kill(pid, SIGKILL));
    TRY(waitid(P_PID, pid, &info, WEXITED | WNOWAIT)), SHOW(info.si_code), SHOW(info.si_status), CHECK(info.si_pid == pid);
    TRY(kill(pid, 0)), SHOW(status_of(pid)), TRY(kill(pid, 0));
    sigprocmask(SIG_UNBLOCK, only(SIGCHLD), NULL);
    SHOW(signals_caught), CHECK(last_caught.si_pid == pid), SHOW(last_caught.si_code);
    signal(SIGCHLD, SIG_IGN);
    IN_CHILD();
    TRY(wait(NULL));
}

CASE(a_parent_gets_its_childrens_cpu_time)
{
    struct rusage own, all;
    pid_t pid = IN_CHILD(while (nanoseconds_on(CLOCK_PROCESS_CPUTIME_ID) < 30 * MILLISECOND));
    wait4(pid, NULL, 0, &own), getrusage(RUSAGE_CHILDREN, &all);
    CHECK(own.ru_utime.tv_usec + own.ru_stime.tv_usec >= 20000 || own.ru_utime.tv_sec), CHECK(own.ru_maxrss > 0);
    CHECK(all.ru_utime.tv_usec + all.ru_stime.tv_usec >= 20000 || all.ru_utime.tv_sec || all.ru_stime.tv_sec);
}

CASE(groups_and_sessions)
{
    pid_t first = IN_CHILD(pause()), second = IN_CHILD(pause());
    TRY(setpgid(first, 0)), TRY(setpgid(second, first)), CHECK(getpgid(second) == first), CHECK(getsid(first) == getsid(0));
    TRY(setpgid(first, -1)), TRY(kill(-first, SIGUSR1));
    SHOW(status_of(-first)), SHOW(status_of(-first)), TRY(waitpid(-first, NULL, 0));
    SHOW(status_of(IN_CHILD(CHECK(setsid() == getpid()), CHECK(getpgrp() == getpid()), TRY(setsid()), TRY(setpgid(0, 0)))));
}

CASE(an_orphan_goes_to_the_nearest_reaper)
{
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    pid_t child = IN_CHILD(
        int ready[2];
        CHECK(!pipe(ready));
        IN_CHILD(prctl(PR_SET_PDEATHSIG, SIGUSR2), close(ready[1]), pause());
        close(ready[1]), SHOW(read(ready[0], ready, 1)));
    SHOW(status_of(child)), SHOW(status_of(-1));
    prctl(PR_SET_CHILD_SUBREAPER, 0);
}

CASE(a_descriptor_for_a_process)
{
    pid_t pid = IN_CHILD(pause());
    struct pollfd ended = {syscall(434, pid, 0), POLLIN, 0};
    SHOW(poll(&ended, 1, 0)), TRY(syscall(424, ended.fd, SIGUSR1, NULL, 0)), SHOW(poll(&ended, 1, -1));
    SHOW(status_of(pid)), TRY(syscall(424, ended.fd, SIGUSR1, NULL, 0));
    close(ended.fd);
}

CASE(execve_fails_before_it_changes_anything)
{
    char *none[] = {"x", NULL}, *huge[] = {memset(calloc(1, 200000), 'a', 199999), NULL};
    write_file("plain", "#!/bin/sh\n", 0644), write_file("junk", "junk\n", 0755);
    write_file("orphan", "#!/no/such\n", 0755), write_file("loop", "#!./loop\n", 0755);
    TRY(execv("absent", none)), TRY(execv(".", none)), TRY(execv("plain", none)), TRY(execv("junk", none));
    TRY(execv("orphan", none)), TRY(execv("loop", none)), TRY(execv("/bin/sh", huge)), TRY(execv("junk/x", none));
    unlink("plain"), unlink("junk"), unlink("orphan"), unlink("loop"), free(huge[0]);
}

static void *execute(void *unused)
{
    execl("/bin/sh", "sh", "-c", "exit 4", NULL);
    return unused;
}

CASE(execve_runs_scripts_and_keeps_what_it_should)
{
    pthread_t thread;
    write_file("script", "#!/bin/echo  one argument \nignored\n", 0755), write_file("outer", "#!./script\n", 0755);
    SHOW(status_of(IN_CHILD(execl("./outer", "name", "a", "b c", NULL))));
    SHOW(status_of(IN_CHILD(
        dup2(1, 8), dup3(1, 9, O_CLOEXEC), close(2), signal(SIGUSR1, SIG_IGN), catch_signal(SIGUSR2);
        execle("/bin/sh", "sh", "-c", "echo $A >&8; echo lost >&9; kill -USR1 $$; kill -USR2 $$", NULL, (char *[]){"A=b", NULL}))));
    SHOW(status_of(IN_CHILD(pthread_create(&thread, NULL, execute, NULL), pause())));
    SHOW(status_of(IN_CHILD(fexecve(open("/bin/echo", O_RDONLY), (char *[]){"echo", "by descriptor", NULL}, environ))));
    unlink("script"), unlink("outer");
}

CASE(vfork_spawn_system_and_popen)
{
    volatile int stored = 0;
    char line[32] = "";
    pid_t pid = vfork();
    if (!pid)
        stored = 1, _exit(2);
    SHOW(stored), SHOW(status_of(pid));
    SHOW(posix_spawn(&pid, "absent", NULL, NULL, (char *[]){"x", NULL}, environ) == ENOENT);
    SHOW(system("exit 3"));
    FILE *pipeline = popen("echo one two | tr a-z A-Z", "r");
    printf("%s", fgets(line, sizeof line, pipeline));
    SHOW(pclose(pipeline));
}

CASE(many_children_in_turn_and_at_once)
{
    int failures = 0;
    for (int i = 0; i < 30; i++)
        failures += status_of(IN_CHILD(_exit(i))) != i << 8;
    for (int i = 0; i < 12; i++)
        IN_CHILD(usleep(1000));
    for (int i = 0; i < 12; i++)
        failures += status_of(-1) != 0;
    SHOW(failures);
}

CASE(mappings_that_grow_move_or_are_locked)
{
    char *room = mmap(NULL, 1024 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *top = room + 1023 * PAGE;
    unsigned char resident;
    munmap(room, 1023 * PAGE);
    TRY(mmap(top, PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_GROWSDOWN, -1, 0));
    SHOW(status_of(IN_CHILD(top[-3 * PAGE] = 1, TRY(msync(top - 2 * PAGE, PAGE, MS_ASYNC)))));
    munmap(top, PAGE);

    char *page = mmap(NULL, PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    TRY(mlock(page, PAGE)), mincore(page, PAGE, &resident), SHOW(resident & 1), munlock(page, PAGE);
    *page = 7;
    char *moved = (char *)syscall(SYS_mremap, page, PAGE, PAGE, MREMAP_MAYMOVE | 4 /* DONTUNMAP */, 0);
    SHOW(*moved), SHOW(*page), munmap(page, PAGE), munmap(moved, PAGE);

    int zero = open("/dev/zero", O_RDONLY);
    page = mmap(NULL, PAGE, PROT_READ, MAP_SHARED, zero, 0);
    TRY(mprotect(page, PAGE, WRITABLE)), TRY(mmap(NULL, PAGE, WRITABLE, MAP_SHARED, zero, 0));
    munmap(page, PAGE), close(zero);
}

CASE(limits_on_memory_hold)
{
    SHOW(status_of(IN_CHILD(
        setrlimit(RLIMIT_AS, &(struct rlimit){2UL << 30, 2UL << 30});
        TRY(mmap(NULL, 3UL << 30, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
        TRY(mmap(NULL, 1UL << 20, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)))));
    char *pages = mmap(NULL, 3 * PAGE, WRITABLE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    unsigned char resident[3];
    pages[PAGE] = 1;
    TRY(mincore(pages, 3 * PAGE, resident)), SHOW(resident[0] & 1), SHOW(resident[1] & 1);
    munmap(pages, 3 * PAGE);
}
