/* Who a process is, and what an ordinary user may not change. */
#include "case.h"

#include <linux/capability.h>
#include <sys/fsuid.h>
#include <sys/personality.h>
#include <sys/timex.h>

CASE(ids_can_be_set_to_what_they_are)
{
    TRY(setuid(getuid())), TRY(setgid(getgid())), TRY(seteuid(getuid())), TRY(setregid(-1, getgid()));
    TRY(setresuid(getuid(), -1, getuid())), TRY(setresgid(-1, -1, -1)), TRY(setuid(-1));
    CHECK(setfsuid(-1) == (int)getuid() && setfsgid(getgid()) == (int)getgid());
    if (getuid())
        TRY(setuid(0)), TRY(setreuid(-1, 0)), TRY(setresgid(-1, -1, getgid() + 1)), TRY(chroot("/"));
}

CASE(capabilities_read_back)
{
    struct __user_cap_header_struct header = {0};
    struct __user_cap_data_struct data[2];
    TRY(syscall(SYS_capget, &header, data)), SHOW(header.version);
    TRY(syscall(SYS_capget, &header, data)), TRY(syscall(SYS_capset, &header, data));
    CHECK(!data[0].effective == !!getuid());
    data[0].effective = 1;
    if (getuid())
        TRY(syscall(SYS_capset, &header, data));
}

CASE(the_personality_and_the_clocks_state_can_be_read)
{
    int old = personality(0xffffffff);
    CHECK(personality(ADDR_NO_RANDOMIZE) == old), SHOW(personality(old));
    TRY(adjtimex(&(struct timex){0})), TRY(syscall(SYS_ioprio_get, 1, 0));
}
