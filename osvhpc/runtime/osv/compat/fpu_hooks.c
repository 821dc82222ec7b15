/* OSv saves the FPU with XSAVE of all that XCR0 enables, in 832 bytes of its stack. With a rank's
 * further components enabled, that would overflow. So its two routines for this are replaced by
 * ones that keep to the components that OSv knows, and arch/entry.S saves the rank's. */
#include <elf.h>

#include "compat/osv_symbols.h"
#include "mm/mm.h"

static volatile bool has_saved, has_restored;

/* These run before OSv has saved the vector registers, so they must use none. */
__attribute__((target("no-sse"))) static void save(void *area)
{
    __asm__ volatile("xsave64 (%0)" : : "r"(area), "a"(XSTATE_OF_OSV), "d"(0) : "memory");
    if (!has_saved)
        has_saved = true;
}

__attribute__((target("no-sse"))) static void restore(void *area)
{
    __asm__ volatile("xrstor64 (%0)" : : "r"(area), "a"(XSTATE_OF_OSV), "d"(0) : "memory");
    if (!has_restored)
        has_restored = true;
}

static uint64_t kernel_tag(int64_t tag)
{
    const Elf64_Ehdr *header = osv_kernel_start;
    const Elf64_Phdr *segments = (const void *)((const char *)header + header->e_phoff);
    for (const Elf64_Phdr *segment = segments; segment < segments + header->e_phnum; segment++)
        for (const Elf64_Dyn *entry = (void *)segment->p_vaddr; segment->p_type == PT_DYNAMIC && entry->d_tag; entry++)
            if (entry->d_tag == tag)
                return entry->d_un.d_val;
    return 0;
}

/* OSv picks the routines at boot (they are ifuncs), and calls them through its GOT. One store
 * there replaces each, even while other CPUs take interrupts. */
static void replace_in(int64_t table, int64_t size)
{
    const Elf64_Rela *first = (void *)kernel_tag(table), *end = first + kernel_tag(size) / sizeof *first;
    for (const Elf64_Rela *each = first; each < end; each++) {
        void (*volatile *slot)(void *) = (void *)each->r_offset;
        if (ELF64_R_TYPE(each->r_info) != R_X86_64_IRELATIVE)
            continue;
        if (*slot == osv_save_fpu)
            *slot = save;
        else if (*slot == osv_restore_fpu)
            *slot = restore;
    }
}

void fpu_hooks_install(void)
{
    require_of_osv(!memcmp(osv_kernel_start, ELFMAG, SELFMAG), "its ELF header is not in memory");
    replace_in(DT_RELA, DT_RELASZ);
    replace_in(DT_JMPREL, DT_PLTRELSZ);
    volatile char *page = mmap(NULL, PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    *page = 1; /* a page fault saves the FPU */
    munmap((void *)page, PAGE);
    require_of_osv(has_saved && has_restored, "it saves the FPU in another way");
}
