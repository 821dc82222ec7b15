/* A crash on OSv leaves nothing. This writes the ELF core file that Linux would: the threads'
 * registers, the list of mapped files, and the memory that is not in those files. */
#include <elf.h>
#include <stdio.h>
#include <sys/procfs.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "fs/local/local.h"
#include "mm/page_table.h"
#include "sys/debugging.h"

#define DUMPING (SIGNAL_BIT(SIGQUIT) | SIGNAL_BIT(SIGILL) | SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGABRT) | \
                 SIGNAL_BIT(SIGBUS) | SIGNAL_BIT(SIGFPE) | SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGXCPU) | \
                 SIGNAL_BIT(SIGXFSZ) | SIGNAL_BIT(SIGSYS))
#define BATCH (1UL << 20)

struct crash {
    siginfo_t info;
    int tid;
    char name[16];
    struct buffer own, others; /* the notes of the thread that crashed, and of the rest */
};

struct output {
    struct task *task;
    struct file *file;
    uint64_t room; /* under RLIMIT_CORE. As on Linux, holes do not count */
    uint64_t offset;
    struct buffer waiting; /* to be written at the offset */
    bool failed;
};

void core_end_by_signal(struct task *task, const siginfo_t *info)
{
    struct rank *rank = task->rank;
    if (!rank->ending && SIGNAL_BIT(info->si_signo) & DUMPING && !rank->undumpable && !rank->lender) {
        rank->crash = allocate(sizeof *rank->crash);
        *rank->crash = (struct crash){.info = *info, .tid = task->tid};
        memcpy(rank->crash->name, task->name, sizeof task->name);
    }
    rank_end(rank, info->si_signo);
}

static void add_note(struct buffer *notes, uint32_t type, const void *data, size_t size)
{
    buffer_add(notes, &(Elf64_Nhdr){sizeof "CORE", size, type}, sizeof(Elf64_Nhdr));
    buffer_add(notes, "CORE\0\0\0", 8);
    buffer_add(notes, data, size);
    buffer_add(notes, "\0\0", -size % 4);
}

void core_note_thread(struct task *task)
{
    struct crash *crash = task->rank->crash;
    struct buffer *notes = task->tid == crash->tid ? &crash->own : &crash->others;
    struct debug_thread thread = debug_describe(task);
    prstatus_t status = {.pr_info.si_signo = crash->info.si_signo, .pr_cursig = crash->info.si_signo,
                         .pr_sighold = task->blocked, .pr_pid = task->tid, .pr_fpvalid = 1};
    memcpy(status.pr_reg, thread.registers, sizeof status.pr_reg);
    add_note(notes, NT_PRSTATUS, &status, sizeof status);
    add_note(notes, NT_FPREGSET, thread.fpu, sizeof thread.fpu);
    if (task->tid == crash->tid)
        add_note(notes, NT_SIGINFO, &crash->info, sizeof crash->info);
}

static bool is_file(const struct region *region)
{
    return region->name && *region->name == '/';
}

static void add_process_notes(struct rank *rank, struct buffer *notes)
{
    prpsinfo_t about = {.pr_sname = 'R', .pr_uid = rank->uid, .pr_gid = rank->gid, .pr_pid = rank->pid};
    struct buffer files = {0}, text = {0};
    for (char **word = rank->argv; *word; word++)
        buffer_print(&text, "%s ", *word);
    snprintf(about.pr_psargs, sizeof about.pr_psargs, "%s", text.data ?: "");
    memcpy(about.pr_fname, rank->crash->name, sizeof about.pr_fname);
    add_note(notes, NT_PRPSINFO, &about, sizeof about);
    add_note(notes, NT_AUXV, rank->auxiliary, auxiliary_size(rank));

    text.size = 0;
    buffer_add(&files, (uint64_t[]){0, PAGE}, 2 * sizeof(uint64_t));
    for (struct region *region = rank->regions; region < rank->regions + rank->region_count; region++) {
        if (!is_file(region))
            continue;
        buffer_add(&files, (uint64_t[]){region->start, region->end, region->offset / PAGE}, 3 * sizeof(uint64_t));
        buffer_add(&text, region->name, strlen(region->name) + 1);
        ++*(uint64_t *)files.data;
    }
    buffer_add(&files, text.data, text.size);
    add_note(notes, NT_FILE, files.data, files.size);
    buffer_free(&files);
    buffer_free(&text);
}

/* Of a file that the process has not changed, gdb needs only the ELF header, for its build id. */
static uint64_t dumped_size(struct rank *rank, const struct region *region)
{
    uint64_t size = region->end - region->start;
    if (!region->protection || region->not_dumped || region->past_end || region_cache(region) ||
        (region->object && region->object->segment))
        return 0;
    if (!is_file(region))
        return size;
    for (uint64_t at = region->start; at < region->end; at += PAGE)
        if (page_table_entry(rank->page_table, at) & ENTRY_OWNED)
            return size;
    return region->offset ? 0 : PAGE;
}

static void flush(struct output *out)
{
    size_t size = LESSER(out->waiting.size, out->room);
    if (size && !out->failed)
        out->failed = file_transfer(out->task, out->file, out->waiting.data, size, out->offset, true) != (long)out->waiting.size;
    out->failed |= size < out->waiting.size;
    out->room -= size;
    out->offset += out->waiting.size;
    out->waiting.size = 0;
}

static void put(struct output *out, uint64_t offset, const void *data, size_t size)
{
    if (offset != out->offset + out->waiting.size || out->waiting.size >= BATCH) {
        flush(out);
        out->offset = offset;
    }
    buffer_add(&out->waiting, data, size);
}

/* NULL for a page that was never touched. */
static const void *page_at(struct rank *rank, const struct region *region, uint64_t address)
{
    uint64_t entry = page_table_entry(rank->page_table, address), physical = 0;
    if (entry)
        physical = (entry & ENTRY_ADDRESS) + address % entry_size(entry);
    else if (region->object)
        physical = (is_file(region) || region->object->mapping ? object_page : object_find_page)(
            region->object, region->offset + address - region->start);
    return physical ? pages_virtual(physical) : NULL;
}

static void put_memory(struct output *out, const struct region *region, const Elf64_Phdr *segment)
{
    static const char zeros[PAGE];
    struct rank *rank = out->task->rank;
    for (uint64_t at = region->start; at < region->start + segment->p_filesz && !out->failed; at += PAGE) {
        const void *page = page_at(rank, region, at);
        if (page && memcmp(page, zeros, PAGE))
            put(out, segment->p_offset + at - region->start, page, PAGE);
        else if (!page && !region->object && page_table_fits_huge(rank->page_table, at)) /* no page table, so no page */
            at |= HUGE_PAGE - PAGE;
    }
}

/* Gives the file's size. */
static uint64_t put_all(struct output *out, const struct buffer *notes)
{
    struct rank *rank = out->task->rank;
    size_t count = 1 + LESSER(rank->region_count, PN_XNUM - 2);
    Elf64_Phdr *segments = allocate(count * sizeof *segments);
    Elf64_Ehdr header = {.e_ident = {ELFMAG0, ELFMAG1, ELFMAG2, ELFMAG3, ELFCLASS64, ELFDATA2LSB, EV_CURRENT},
                         .e_type = ET_CORE, .e_machine = EM_X86_64, .e_version = EV_CURRENT, .e_phoff = sizeof header,
                         .e_ehsize = sizeof header, .e_phentsize = sizeof *segments, .e_phnum = count};
    *segments = (Elf64_Phdr){.p_type = PT_NOTE, .p_offset = sizeof header + count * sizeof *segments,
                             .p_filesz = notes->size, .p_align = 4};
    uint64_t end = ROUND_UP(segments->p_offset + notes->size, PAGE);
    for (size_t i = 1; i < count; end += segments[i++].p_filesz) {
        const struct region *region = &rank->regions[i - 1];
        int may = region->protection;
        segments[i] = (Elf64_Phdr){
            .p_type = PT_LOAD, .p_offset = end, .p_vaddr = region->start, .p_filesz = dumped_size(rank, region),
            .p_flags = (may & PROT_READ ? PF_R : 0) | (may & PROT_WRITE ? PF_W : 0) | (may & PROT_EXEC ? PF_X : 0),
            .p_memsz = region->end - region->start, .p_align = PAGE};
    }
    put(out, 0, &header, sizeof header);
    put(out, sizeof header, segments, count * sizeof *segments);
    put(out, segments->p_offset, notes->data, notes->size);
    for (size_t i = 1; i < count; i++)
        put_memory(out, &rank->regions[i - 1], &segments[i]);
    flush(out);
    free(segments);
    return end;
}

static void expand(struct task *task, char letter, struct buffer *path)
{
    struct rank *rank = task->rank;
    struct utsname names = {0};
    size_t start = path->size;
    switch (letter) {
    case 'p': case 'P': buffer_print(path, "%d", rank->pid); break;
    case 'i': case 'I': buffer_print(path, "%d", rank->crash->tid); break;
    case 'u': buffer_print(path, "%u", rank->uid); break;
    case 'g': buffer_print(path, "%u", rank->gid); break;
    case 's': buffer_print(path, "%d", rank->crash->info.si_signo); break;
    case 't': buffer_print(path, "%ld", (clock_now() + clock_date_offset) / BILLION); break;
    case 'e': buffer_print(path, "%s", rank->crash->name); break;
    case 'E': buffer_print(path, "%s", rank->program); break;
    case 'f': buffer_print(path, "%s", basename(rank->program)); break;
    case '%': buffer_print(path, "%%"); break;
    case 'h':
        HOST(task, SYS_uname, OUTPUT(&names, sizeof names));
        buffer_print(path, "%s", names.nodename);
    }
    for (; start < path->size; start++)
        path->data[start] = path->data[start] == '/' ? '!' : path->data[start];
}

/* The name follows the host's core_pattern. A guest cannot hand a core to a service of the host's. */
static long create(struct task *task, struct file **file)
{
    char setting[256], uses_pid[4];
    struct buffer path = {0};
    file_read_line(task, "/proc/sys/kernel/core_pattern", setting, sizeof setting);
    file_read_line(task, "/proc/sys/kernel/core_uses_pid", uses_pid, sizeof uses_pid);
    const char *pattern = strchr("|@", *setting) ? "core.%p" : setting;
    for (const char *next = pattern; *next; next++) {
        if (*next != '%')
            buffer_add(&path, next, 1);
        else if (next[1])
            expand(task, *++next, &path);
    }
    if (*uses_pid == '1' && !strstr(pattern, "%p"))
        buffer_print(&path, ".%d", task->rank->pid);
    buffer_add(&path, "", 0);
    HOST(task, SYS_unlink, TEXT(path.data));
    long error = file_open(task, AT_FDCWD, path.data, O_WRONLY | O_CREAT | O_EXCL, 0600, file);
    buffer_free(&path);
    return error;
}

void core_write(struct task *supervisor)
{
    struct rank *rank = supervisor->rank;
    struct crash *crash = rank->crash;
    struct rlimit limit = {0};
    HOST(supervisor, SYS_prlimit64, VALUE(0), VALUE(RLIMIT_CORE), VALUE(0), OUTPUT(&limit, sizeof limit));
    struct output out = {.task = supervisor, .room = limit.rlim_cur};
    if (limit.rlim_cur >= PAGE && !create(supervisor, &out.file)) {
        buffer_add(&crash->own, crash->others.data, crash->others.size);
        add_process_notes(rank, &crash->own);
        uint64_t size = put_all(&out, &crash->own);
        if (!out.failed)
            HOST(supervisor, SYS_ftruncate, VALUE(out.file->host), VALUE(size));
        file_drop(supervisor, out.file);
        rank->status |= WCOREFLAG;
    }
    buffer_free(&out.waiting);
    buffer_free(&crash->own);
    buffer_free(&crash->others);
    free(crash);
    rank->crash = NULL;
}
