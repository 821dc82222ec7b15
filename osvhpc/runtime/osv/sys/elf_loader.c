/* OSv links a program against the kernel's own libc, whose state all processes would share. This
 * loads one as Linux does: with the host's dynamic loader, and so with its own glibc. */
#include "host/connection.h"
#include "mm/mm.h"
#include "sys/program.h"

#define AUXV_SIGNAL_FRAME 51 /* AT_MINSIGSTKSZ, which older headers lack */
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

struct loaded {
    uint64_t base, header_table;
    bool executable_stack;
    const char *path; /* the real one */
};

static long map_segment(struct task *task, struct file *file, const Elf64_Phdr *segment, struct loaded *loaded)
{
    static const char nothing[PAGE];
    int protection = (segment->p_flags & PF_R ? PROT_READ : 0) |
                     (segment->p_flags & PF_W ? PROT_WRITE : 0) |
                     (segment->p_flags & PF_X ? PROT_EXEC : 0);
    uint64_t address = loaded->base + segment->p_vaddr, start = ROUND_DOWN(address, PAGE);
    uint64_t data_end = address + segment->p_filesz, end = address + segment->p_memsz;
    uint64_t zeros = segment->p_filesz ? ROUND_UP(data_end, PAGE) : start;
    long result = 0;
    if (segment->p_filesz)
        result = memory_map(task, start, zeros - start, protection, MAP_PRIVATE | MAP_FIXED | MAP_DENYWRITE, file,
                            ROUND_DOWN(segment->p_offset, PAGE));
    if (result > 0)
        loaded->path = region_at(task->rank, start)->name;
    if (result >= 0 && end > data_end && zeros > data_end && protection & PROT_WRITE)
        result = copy_out(task, data_end, nothing, zeros - data_end);
    if (result >= 0 && end > zeros)
        result = memory_map(task, zeros, end - zeros, protection, ANONYMOUS | MAP_FIXED | MAP_NORESERVE, NULL, 0);
    return result < 0 ? result : 0;
}

/* Where a position-independent file goes. */
static long find_base(struct task *task, const struct elf_file *elf)
{
    uint64_t span = 0, alignment = PAGE;
    for (const Elf64_Phdr *segment = elf->segments; segment < elf->segments + elf->header.e_phnum; segment++) {
        if (segment->p_type != PT_LOAD)
            continue;
        span = GREATER(span, segment->p_vaddr + segment->p_memsz);
        alignment = GREATER(alignment, segment->p_align);
    }
    uint64_t room = (span | alignment) >> AREA_SHIFT ? 0 : space_find(task->rank, ROUND_UP(span, PAGE) + alignment - PAGE, false);
    return room ? (long)ROUND_UP(room, alignment) : -ENOMEM;
}

static long map_elf(struct task *task, const struct elf_file *elf, struct loaded *loaded)
{
    const Elf64_Ehdr *header = &elf->header;
    long result = header->e_type == ET_DYN ? find_base(task, elf) : 0;
    loaded->base = result;
    for (const Elf64_Phdr *segment = elf->segments; segment < elf->segments + header->e_phnum && result >= 0; segment++) {
        if (segment->p_type == PT_GNU_STACK)
            loaded->executable_stack = segment->p_flags & PF_X;
        if (segment->p_type != PT_LOAD)
            continue;
        if (segment->p_filesz && segment->p_offset + segment->p_filesz > (uint64_t)elf->file->status.st_size)
            return -ENOEXEC;
        if (header->e_phoff - segment->p_offset < segment->p_filesz)
            loaded->header_table = loaded->base + segment->p_vaddr + header->e_phoff - segment->p_offset;
        result = map_segment(task, elf->file, segment, loaded);
    }
    return LESSER(result, 0);
}

/* Adds a list's strings to TEXT, and their offsets in it, plus one, to WORDS. */
static void add_list(struct buffer *words, struct buffer *text, char **list)
{
    for (; *list; list++) {
        buffer_add(words, &(uint64_t){text->size + 1}, sizeof(uint64_t));
        buffer_add(text, *list, strlen(*list) + 1);
    }
    buffer_add(words, &(uint64_t){0}, sizeof(uint64_t));
}

/* From the top down: the strings, the auxiliary vector, the two lists, and the number of arguments. */
static long build_stack(struct task *task, const struct program *program, const struct loaded *loaded, uint64_t loader_base)
{
    struct rank *rank = task->rank;
    struct { char random[16], platform[8]; } facts = {.platform = "x86_64"};
    struct buffer words = {0}, text = {0};
    uint64_t argc = 0;
    long error = HOST(task, SYS_getrandom, OUTPUT(facts.random, sizeof facts.random), VALUE(sizeof facts.random));
    if (error < 0)
        return error;
    while (program->argv[argc])
        argc++;
    buffer_add(&words, &argc, sizeof argc);
    buffer_add(&text, &facts, sizeof facts);
    add_list(&words, &text, program->argv);
    add_list(&words, &text, program->envp);
    uint64_t name = text.size;
    buffer_add(&text, program->name, strlen(program->name) + 1);

    uint64_t strings = STACK_END - sizeof(uint64_t) - text.size;
    for (uint64_t *word = (uint64_t *)words.data + 1; (char *)word < words.data + words.size; word++)
        *word += *word ? strings - 1 : 0;
    const uint64_t auxiliary[] = {
        AT_PHDR, loaded->header_table, AT_PHENT, sizeof(Elf64_Phdr), AT_PHNUM, program->executable.header.e_phnum,
        AT_ENTRY, loaded->base + program->executable.header.e_entry, AT_BASE, loader_base,
        AT_PAGESZ, PAGE, AT_CLKTCK, 100, AT_SECURE, 0,
        AT_UID, rank->uid, AT_EUID, rank->uid, AT_GID, rank->gid, AT_EGID, rank->gid,
        AT_EXECFN, strings + name, AT_PLATFORM, strings + sizeof facts.random, AT_RANDOM, strings,
        AUXV_SIGNAL_FRAME, signal_frame_size(), AT_SYSINFO_EHDR, vdso_map(task), AT_NULL, 0,
    };
    _Static_assert(sizeof auxiliary == sizeof rank->auxiliary, "struct rank keeps a copy");
    memcpy(rank->auxiliary, auxiliary, sizeof auxiliary);
    buffer_add(&words, auxiliary, sizeof auxiliary);
    uint64_t top = ROUND_DOWN(strings - words.size, 16UL);
    stack_create(task, STACK_END - top + PAGE, loaded->executable_stack);
    error = copy_out(task, strings, text.data, text.size) ?: copy_out(task, top, words.data, words.size);
    buffer_free(&words);
    buffer_free(&text);
    return error ?: (long)top;
}

long program_load(struct task *loader, struct program *program, struct task *first)
{
    struct rank *rank = loader->rank;
    struct loaded executable = {0}, interpreter = {0};
    bool is_dynamic = program->interpreter.file;
    long result = map_elf(loader, &program->executable, &executable)
                  ?: is_dynamic ? map_elf(loader, &program->interpreter, &interpreter) : 0;
    if (result || (result = build_stack(loader, program, &executable, interpreter.base)) < 0)
        return result;
    first->cpu.regs = (struct registers){
        .rflags = DEFAULT_RFLAGS, .rsp = result,
        .rip = is_dynamic ? interpreter.base + program->interpreter.header.e_entry
                          : executable.base + program->executable.header.e_entry};
    free(rank->program);
    rank->program = duplicate(executable.path && *executable.path ? executable.path : program->name);
    running_set(rank, &program->executable.file->status);
    return 0;
}
