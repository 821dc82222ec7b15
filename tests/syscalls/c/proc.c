/* What one process or thread can learn of another, and the limit on descriptors. */
#include "case.h"

#include <dirent.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>

static FILE *open_in_proc(int pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", pid, name);
    return fopen(path, "r");
}

/* Gives the parent's pid, once the process is in that state. */
static int await_state(int pid, char wanted)
{
    int parent = 0;
    for (char state = 0; state != wanted; usleep(1000)) {
        FILE *stat = open_in_proc(pid, "stat");
        if (fscanf(stat, "%*d %*s %c %d", &state, &parent) != 2)
            abort();
        fclose(stat);
    }
    return parent;
}

CASE(a_childs_state_and_policy_can_be_seen)
{
    int child = fork();
    while (!child)
        pause();
    CHECK(await_state(child, 'S') == getpid());
    TRY(sched_setscheduler(child, SCHED_BATCH, &(struct sched_param){0})), SHOW(sched_getscheduler(child));
    SHOW(sched_getscheduler(0)), TRY(sched_rr_get_interval(child, &(struct timespec){0}));
    kill(child, SIGSTOP), await_state(child, 'T'), kill(child, SIGKILL), await_state(child, 'Z'), waitpid(child, NULL, 0);
    CHECK(!open_in_proc(child, "stat")), TRY(sched_getscheduler(child));
}

CASE(a_child_is_gone_once_it_has_been_waited_for)
{
    int found = 0;
    for (int turn = 0; turn < 10; turn++) {
        int child = fork();
        if (!child)
            _exit(0);
        waitpid(child, NULL, 0);
        found += !kill(child, 0) + (sched_getscheduler(child) >= 0);
    }
    SHOW(found);
}

static void *tell_id(void *id)
{
    *(_Atomic int *)id = own_tid();
    pause();
    return NULL;
}

CASE(threads_are_listed_and_named)
{
    pthread_t thread;
    _Atomic int id = 0;
    char name[16] = "";
    int found = 0;
    pthread_create(&thread, NULL, tell_id, &id);
    while (!id)
        usleep(1000);
    DIR *threads = opendir("/proc/self/task");
    for (struct dirent *entry; (entry = readdir(threads));)
        found += atoi(entry->d_name) == id || atoi(entry->d_name) == getpid() || *entry->d_name == '.';
    SHOW(found), closedir(threads), await_state(id, 'S');
    SHOW(pthread_setname_np(thread, "other")), SHOW(pthread_getname_np(thread, name, sizeof name)), puts(name);
    pthread_cancel(thread), pthread_join(thread, NULL);
    TRY(access("/proc/self/task/1", F_OK));
}

CASE(descriptors_end_at_their_limit)
{
    struct rlimit old;
    int ends[2], last = -1, first = dup(1);
    getrlimit(RLIMIT_NOFILE, &old);
    TRY(setrlimit(RLIMIT_NOFILE, &(struct rlimit){40, old.rlim_max}));
    TRY(dup2(1, 40)), TRY(fcntl(1, F_DUPFD, 40));
    for (int fd; (fd = fcntl(1, F_DUPFD, 30)) >= 0;)
        last = fd;
    puts(strerror(errno)), SHOW(last);
    while (last >= 30)
        close(last--);
    close(first), setrlimit(RLIMIT_NOFILE, &(struct rlimit){first + 1, old.rlim_max});
    TRY(pipe(ends)), CHECK(open("/", O_RDONLY) == first), TRY(open("/", O_RDONLY));
    close(first), TRY(setrlimit(RLIMIT_NOFILE, &old));
}

CASE(each_kind_of_descriptor_gives_its_own_error)
{
    int epoll = epoll_create1(0), counter = eventfd(0, 0), null = open("/dev/null", O_RDWR), path = open("/dev/null", O_PATH);
    struct epoll_event event = {.events = EPOLLIN};
    TRY(epoll_ctl(epoll, EPOLL_CTL_ADD, null, &event)), TRY(epoll_ctl(epoll, EPOLL_CTL_ADD, path, &event));
    TRY(listen(counter, 1)), TRY(send(counter, "", 1, 0)), TRY(fsync(counter)), TRY(fchdir(epoll)), TRY(isatty(path) - 1);
    TRY(readv(null, &(struct iovec){&event, -1}, 1)), TRY(chroot("/dev/null"));
    close(epoll), close(counter), close(null), close(path);
}

CASE(a_signal_for_input_names_its_descriptor)
{
    int ends[2];
    CHECK(!pipe(ends) && dup2(ends[0], 77) == 77 && !close(ends[0]));
    sigprocmask(SIG_BLOCK, only(SIGRTMIN), NULL);
    fcntl(77, F_SETOWN, getpid()), fcntl(77, F_SETSIG, SIGRTMIN), fcntl(77, F_SETFL, O_ASYNC);
    SHOW(write(ends[1], "x", 1)), TRY(sigwaitinfo(only(SIGRTMIN), &last_caught)), SHOW(last_caught.si_fd);
    close(77), close(ends[1]);
}

CASE(a_child_inherits_its_default_slack)
{
    int status;
    prctl(PR_SET_TIMERSLACK, 77L);
    if (!fork())
        prctl(PR_SET_TIMERSLACK, 0L), _exit(prctl(PR_GET_TIMERSLACK));
    wait(&status), SHOW(WEXITSTATUS(status)), prctl(PR_SET_TIMERSLACK, 0L);
}
