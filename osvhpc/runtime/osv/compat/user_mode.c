/* OSv runs programs in ring 0, where a stray store can reach any page. A process runs in ring 3
 * instead. This copies OSv's segment table, and adds the two segments which that needs. */
#include <string.h>

#include "arch/cpu.h"
#include "compat/kernel.h"
#include "util.h"

#define USER_CODE_SEGMENT 0x00affb000000ffffUL
#define USER_DATA_SEGMENT 0x00cff3000000ffffUL

struct __attribute__((packed)) table_register {
    uint16_t limit;
    uint64_t *segments;
};

/* A return to ring 3 empties the segment registers that hold the kernel's selectors, and may then
 * lose their bases. One that is already empty is left alone. */
static void empty_fs_and_gs(void)
{
    uint64_t fs, gs;
    __asm__ volatile("cli; rdfsbase %0; rdgsbase %1; mov %k2, %%fs; mov %k2, %%gs; wrfsbase %0; wrgsbase %1; sti"
                     : "=&r"(fs), "=&r"(gs) : "r"(0) : "memory");
}

void user_mode_install_here(void)
{
    struct table_register theirs, ours = {USER_SS | 7, NULL};
    __asm__ volatile("sgdt %0" : "=m"(theirs));
    require_of_osv(theirs.limit < (USER_CS & ~7), "its segment table is larger");
    ours.segments = memcpy(allocate(ours.limit + 1), theirs.segments, theirs.limit + 1);
    ours.segments[USER_CS / 8] = USER_CODE_SEGMENT;
    ours.segments[USER_SS / 8] = USER_DATA_SEGMENT;
    __asm__ volatile("lgdt %0" : : "m"(ours) : "memory");
    empty_fs_and_gs();
}
