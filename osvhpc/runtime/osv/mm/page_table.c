/* OSv has one set of page tables. Each process gets its own here, which OSv never sees. They also
 * hold OSv's entries, closed to the process, so entering the runtime needs no change of tables. */
#include "mm/page_table.h"

#include "compat/kernel.h"

#define HUGE_SHIFT 21
#define PAGE_SHIFT 12
#define KERNEL_SLOT (KERNEL_START >> 30) /* in the table below the root's first entry */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* no other is taken under it */
static struct page_table *unused;

/* A pass over the pages of a range. */
struct visit {
    struct page_table *table, *child;
    uint64_t start, end, distance;
    uint64_t *emptied; /* a list of tables, which are freed once no CPU can be reading them */
    int protection;
    struct residency counted;
    bool frees_tables, small_pages_only, took_access;
    void (*change)(struct visit *, uint64_t address, uint64_t *entry);
};

static uint64_t *below(uint64_t entry)
{
    return pages_virtual(entry & ENTRY_ADDRESS);
}

static uint64_t *empty_table(void)
{
    return memset(pages_allocate(), 0, PAGE);
}

static uint64_t *root_with(uint64_t *lowest)
{
    uint64_t *root = empty_table();
    const uint64_t *kernel = below(pages_kernel_root());
    for (uint64_t slot = 0; slot < ENTRIES; slot++)
        if (!is_rank_address((void *)(slot << ROOT_SHIFT)))
            root[slot] = kernel[slot] & ~ENTRY_USER;
    root[0] = pages_physical(lowest) | ENTRY_TABLE;
    return root;
}

static void use_root(struct page_table *table, uint64_t *root)
{
    table->root = root;
    table->cr3 = pages_physical(root) | (root == table->lasting_root ? 0 : HIDES_KERNEL);
    table->changes += 2 * CHANGES_LISTED; /* too many to list, so each CPU loads the root anew */
}

struct page_table *page_table_create(void)
{
    pthread_mutex_lock(&lock);
    struct page_table *table = unused;
    unused = table ? table->next_unused : NULL;
    pthread_mutex_unlock(&lock);
    if (!table) {
        uint64_t *lowest = empty_table();
        lowest[KERNEL_SLOT] = below(below(pages_kernel_root())[0])[KERNEL_SLOT] & ~ENTRY_USER;
        table = allocate(sizeof *table);
        table->lasting_root = root_with(lowest);
    }
    table->most_resident = 0;
    use_root(table, table->lasting_root);
    return table;
}

void page_table_release(struct page_table *table)
{
    if (table->root != table->lasting_root) {
        pages_free(below(table->root[0]));
        pages_free(table->root);
    }
    pthread_mutex_lock(&lock);
    table->next_unused = unused;
    unused = table;
    pthread_mutex_unlock(&lock);
}

void page_table_flush(struct page_table *table)
{
    atomic_thread_fence(memory_order_seq_cst);
    if (table->running) /* the others catch up as they next enter the process's code */
        kernel_interrupt_other_cpus();
}

/* Some CPU may be running the kernel on the lasting root, so the process gets another. */
void page_table_hide_kernel(struct page_table *table)
{
    uint64_t *old = table->root, *old_lowest = below(old[0]);
    if (old != table->lasting_root)
        return;
    uint64_t *lowest = memcpy(pages_allocate(), old_lowest, PAGE), *root = memcpy(pages_allocate(), old, PAGE);
    lowest[KERNEL_SLOT] = 0;
    root[0] = pages_physical(lowest) | ENTRY_TABLE;
    use_root(table, root);
    page_table_flush(table);
    for (uint64_t slot = 0; slot < ENTRIES; slot++) {
        if (slot != KERNEL_SLOT)
            old_lowest[slot] = 0;
        if (slot && old[slot] & ENTRY_USER)
            old[slot] = 0;
    }
}

static void note_change(struct page_table *table, uint64_t address)
{
    uint64_t count = atomic_load_explicit(&table->changes, memory_order_relaxed);
    table->changed[count % CHANGES_LISTED] = address;
    atomic_store_explicit(&table->changes, count + 1, memory_order_release);
}

static void split_huge(struct page_table *table, uint64_t address, uint64_t *entry)
{
    uint64_t *small = pages_allocate();
    for (uint64_t i = 0; i < ENTRIES; i++)
        small[i] = (*entry & ~ENTRY_HUGE) + i * PAGE;
    __atomic_store_n(entry, pages_physical(small) | ENTRY_TABLE, __ATOMIC_RELEASE);
    note_change(table, address);
}

/* The entry that is nearest to the page, or that is for 1 << LOWEST bytes. */
static uint64_t *find_entry(struct page_table *table, uint64_t address, int lowest)
{
    uint64_t *entries = table->root;
    for (int shift = ROOT_SHIFT;; shift -= LEVEL_BITS) {
        uint64_t *entry = &entries[address >> shift & (ENTRIES - 1)];
        if (shift == lowest || !*entry || *entry & ENTRY_HUGE)
            return entry;
        entries = below(*entry);
    }
}

uint64_t page_table_entry(struct page_table *table, uint64_t address)
{
    bool is_kernel = address >= KERNEL_START && address < KERNEL_END && table->root == table->lasting_root;
    return is_kernel || !is_rank_address((void *)address) ? 0 : *find_entry(table, address, PAGE_SHIFT);
}

const uint64_t *page_table_entries(struct page_table *table, uint64_t address)
{
    return find_entry(table, address, PAGE_SHIFT);
}

bool page_table_fits_huge(struct page_table *table, uint64_t address)
{
    return !*find_entry(table, address, HUGE_SHIFT);
}

uint64_t entry_for(uint64_t physical, int protection, uint64_t flags)
{
    return physical | flags | ENTRY_PRESENT | ENTRY_USED | (protection ? ENTRY_USER : 0) |
           (protection & PROT_WRITE ? ENTRY_WRITABLE : 0) | (protection & PROT_EXEC ? 0 : ENTRY_NO_EXECUTE);
}

void page_table_set(struct page_table *table, uint64_t address, uint64_t value)
{
    uint64_t *entry = &table->root[address >> ROOT_SHIFT];
    for (int shift = ROOT_SHIFT - LEVEL_BITS; 1UL << shift >= entry_size(value); shift -= LEVEL_BITS) {
        if (!*entry)
            __atomic_store_n(entry, pages_physical(empty_table()) | ENTRY_TABLE, __ATOMIC_RELEASE);
        if (*entry & ENTRY_HUGE)
            split_huge(table, address, entry);
        entry = &below(*entry)[address >> shift & (ENTRIES - 1)];
    }
    if (__atomic_exchange_n(entry, value, __ATOMIC_RELEASE))
        note_change(table, address);
    else if ((table->resident += entry_size(value)) > table->most_resident)
        table->most_resident = table->resident;
}

static bool is_empty(const uint64_t *entries)
{
    for (int i = 0; i < ENTRIES; i++)
        if (entries[i])
            return false;
    return true;
}

static void visit_table(struct visit *visit, uint64_t *entries, uint64_t base, int shift)
{
    uint64_t size = 1UL << shift, first = visit->start > base ? (visit->start - base) >> shift : 0;
    uint64_t *end = entries + LESSER(ENTRIES, (visit->end - base + size - 1) >> shift);
    for (uint64_t *entry = entries + first; entry < end; entry++) {
        if (!*entry)
            continue;
        uint64_t address = base + (entry - entries) * size;
        bool whole = address >= visit->start && address + size <= visit->end;
        if (shift == HUGE_SHIFT && *entry & ENTRY_HUGE && (!whole || visit->small_pages_only))
            split_huge(visit->table, address, entry);
        if (shift == PAGE_SHIFT || (shift == HUGE_SHIFT && *entry & ENTRY_HUGE)) {
            visit->change(visit, address, entry);
        } else if (*entry & ENTRY_USER) { /* the kernel's tables lack it */
            uint64_t *lower = below(*entry);
            visit_table(visit, lower, address, shift - LEVEL_BITS);
            if (visit->frees_tables && entry != visit->table->root && is_empty(lower)) {
                *entry = 0;
                note_change(visit->table, address);
                lower[0] = (uint64_t)visit->emptied; /* not present, since the address is even */
                visit->emptied = lower;
                visit->took_access = true;
            }
        }
    }
}

static void visit_range(struct visit *visit)
{
    visit->end = LESSER(visit->end, 1UL << 47);
    if (visit->start < visit->end)
        visit_table(visit, visit->table->root, 0, ROOT_SHIFT);
    if (visit->took_access)
        page_table_flush(visit->table);
    for (uint64_t *each; (each = visit->emptied); pages_free(each))
        visit->emptied = (uint64_t *)each[0];
}

/* A page that was not writable stays so unless it is the process's alone: a store must fault. */
static void protect(struct visit *visit, uint64_t address, uint64_t *entry)
{
    uint64_t old = *entry, physical = old & ENTRY_ADDRESS;
    int protection = visit->protection;
    if (protection & PROT_WRITE && !(old & ENTRY_WRITABLE) &&
        (!(old & ENTRY_OWNED) || frames_are_shared(physical, entry_size(old))))
        protection &= ~PROT_WRITE;
    uint64_t value = entry_for(physical, protection, old & (ENTRY_OWNED | ENTRY_HUGE));
    if (value == old)
        return;
    *entry = value;
    note_change(visit->table, address);
    visit->took_access |= (old & ~value & (ENTRY_USER | ENTRY_WRITABLE)) || (value & ~old & ENTRY_NO_EXECUTE);
}

void page_table_protect(struct page_table *table, uint64_t start, uint64_t end, int protection)
{
    visit_range(&(struct visit){table, .start = start, .end = end, .protection = protection, .change = protect});
}

static void count(struct visit *visit, uint64_t address, uint64_t *entry)
{
    (void)address;
    visit->counted.all += entry_size(*entry);
    visit->counted.anonymous += *entry & ENTRY_OWNED ? entry_size(*entry) : 0;
    visit->counted.huge += *entry & ENTRY_HUGE ? HUGE_PAGE : 0;
}

struct residency page_table_count(struct page_table *table, uint64_t start, uint64_t end)
{
    struct visit visit = {table, .start = start, .end = end, .change = count};
    visit_range(&visit);
    return visit.counted;
}

static uint64_t take_out(struct page_table *table, uint64_t address, uint64_t *entry)
{
    uint64_t old = *entry;
    *entry = 0;
    note_change(table, address);
    table->resident -= entry_size(old);
    return old;
}

static void drop(struct visit *visit, uint64_t address, uint64_t *entry)
{
    uint64_t old = take_out(visit->table, address, entry);
    if (old & ENTRY_OWNED)
        frames_put(old & ENTRY_ADDRESS, entry_size(old));
}

void page_table_unmap(struct page_table *table, uint64_t start, uint64_t end)
{
    if (table->running) /* other threads must lose the pages before those are freed */
        page_table_protect(table, start, end, PROT_NONE);
    visit_range(&(struct visit){table, .start = start, .end = end, .frees_tables = true, .change = drop});
}

static void move(struct visit *visit, uint64_t address, uint64_t *entry)
{
    page_table_set(visit->table, address + visit->distance, take_out(visit->table, address, entry));
    visit->took_access = true;
}

void page_table_move(struct page_table *table, uint64_t start, uint64_t end, uint64_t to)
{
    visit_range(&(struct visit){table, .start = start, .end = end, .distance = to - start,
                                .small_pages_only = (to - start) % HUGE_PAGE, .change = move});
}

static void share(struct visit *visit, uint64_t address, uint64_t *entry)
{
    if (*entry & ENTRY_OWNED) {
        frames_share(*entry & ENTRY_ADDRESS, entry_size(*entry));
        *entry &= ~ENTRY_WRITABLE;
        note_change(visit->table, address);
    }
    page_table_set(visit->child, address, *entry);
}

void page_table_share(struct page_table *table, struct page_table *child, uint64_t start, uint64_t end)
{
    visit_range(&(struct visit){table, child, start, end, .change = share});
}
