/* A rank's proxy is started with agent=FD, and gets the rest from that socket. The rank's own
 * command follows "--". A Linux guest's file proxy is started with connection=FD, and ends when that closes.
 * With read=PATH and write=PATH, it only confines the command after "--". */
#include <sys/prctl.h>
#include <sys/resource.h>

#include "root/root.h"
#include "saving.h"

const char *program_name = "a rank";

/* Since Linux 6.12, a thread preempts a vCPU on waking only if its scheduler slice is shorter.
 * That gives it no more CPU time in all. Older kernels ignore the request. */
static void shorten_scheduler_slice(void)
{
    enum { KEEP_POLICY = 8, NANOSECONDS = 100000 };
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } wanted = {sizeof wanted, .flags = KEEP_POLICY, .nice = getpriority(PRIO_PROCESS, 0), .runtime = NANOSECONDS};
    syscall(SYS_sched_setattr, 0, &wanted, 0);
}

static void start_file_proxy(int connection)
{
    struct rlimit files; /* it opens them for all the ranks */
    if (!getrlimit(RLIMIT_NOFILE, &files))
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    connection_start(connection);
    shared_map(option_number("bounce_buffer", -1), -1);
}

int main(int count, char **words)
{
    prctl(PR_SET_NAME, "osvhpc-proxy");
    int next = 1;
    while (next < count && strcmp(words[next], "--"))
        option_add(words[next++]);
    if (next + 1 < count)
        program_name = words[next + 1];
    if (option("agent", 0)) {
        agent_join(option_number("agent", -1), option_number("agent_child", 0), option_number("launcher", 0));
        agent_await_go();
    } else if (option("connection", 0)) {
        start_file_proxy(option_number("connection", -1));
        freeze_start(option_number("freeze", -1), option_number("transcript", -1));
    } else if (option("read", 0) && next + 1 < count) {
        confine_and_run(words + next + 1);
    } else {
        proxy_fail("use `osvhpc mpirun` or `osvhpc exec`", "%s is not for starting by hand", words[0]);
    }
    descriptors_inherit();
    shorten_scheduler_slice();
    spin_start(option_number("launcher", 0));
    if (option("sandbox", 0) && root_is_in_use())
        confine_proxy();
    serve_start();
    serve();
}
