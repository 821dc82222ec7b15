/* On Linux, processes that map one file share its pages; that is MPI's shared memory. Here the
 * guest keeps one copy of each such file for all its ranks, and writes changed pages back. */
#include <sys/shm.h>
#include <unistd.h>

#include "fs/file.h"
#include "host/connection.h"
#include "mm/mm.h"

#define CHUNK HUGE_PAGE /* OSv allocates shared memory in these */
#define CHUNK_PAGES (CHUNK / PAGE)
#define LARGEST_LOAD (1UL << 20) /* mostly zeros, which are not sent */
#define LARGEST_FILE (1UL << 46)

struct chunk {
    struct chunk *next;
    uint64_t offset;
    char *view;
    uint64_t saved[CHUNK_PAGES]; /* a hash of each page as the host has it */
};

struct shared {
    struct shared *next;
    dev_t device;
    ino_t inode;
    int segment; /* OSv's id of shared memory is a descriptor that can be mapped */
    int attachments, writers;
    struct chunk *chunks;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;      /* held across host calls */
static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER; /* for a quick look at the list */
static struct shared *all;

static void enter(struct task *task)
{
    pthread_mutex_unlock(&task->rank->lock);
    pthread_mutex_lock(&lock);
    pthread_mutex_lock(&task->rank->lock);
}

static struct shared **find(const struct file *file)
{
    struct shared **slot = &all;
    while (*slot && ((*slot)->inode != file->status.st_ino || (*slot)->device != file->status.st_dev))
        slot = &(*slot)->next;
    return slot;
}

static bool writable(const struct file *file)
{
    return (file->flags & O_ACCMODE) != O_RDONLY && !(file->flags & O_APPEND);
}

bool shared_exists(struct file *file)
{
    pthread_mutex_lock(&list_lock);
    bool exists = *find(file);
    pthread_mutex_unlock(&list_lock);
    return exists;
}

/* A page of zeros gives 0, and a change to any one word always shows. */
static uint64_t hash_page(const char *page)
{
    uint64_t hash = 0;
    for (const uint64_t *word = (const void *)page; word < (const uint64_t *)(page + PAGE); word++) {
        hash = (hash ^ *word) * 0x9e3779b97f4a7c15;
        hash ^= hash >> 29;
    }
    return hash;
}

/* With CLEAR, whatever the host does not send is zeroed; a new chunk is zero already. */
static long load(struct task *task, struct file *file, struct chunk *chunk, uint64_t from,
                 uint64_t to, bool clear)
{
    for (uint64_t size; from < to; from += size) {
        size = LESSER(to - from, LARGEST_LOAD);
        long got = host_call(task, &(struct host_call){
            .number = CALL_LOAD, .trimmed = 2,
            .arg = {VALUE(file->host), OUTPUT(chunk->view + from, size), VALUE(size),
                    VALUE(chunk->offset + from)}});
        if (got < 0)
            return got;
        if (clear)
            memset(chunk->view + from + got, 0, size - got);
        for (uint64_t at = from; !clear && at < from + got; at += PAGE)
            chunk->saved[at / PAGE] = hash_page(chunk->view + at);
    }
    return 0;
}

/* Always populated at once: OSv's shared memory has no lock against two faults at a time.
 * In halves of a huge page, so that it gets none: OSv aborts on one whose address and offset differ. */
char *shared_map_pages(int segment, uint64_t address, uint64_t size, int protection, uint64_t offset)
{
    for (uint64_t done = 0; done < size; done += CHUNK / 2)
        if (mmap((void *)(address + done), LESSER(CHUNK / 2, size - done), protection,
                 MAP_SHARED | MAP_POPULATE | MAP_FIXED, segment, offset + done) == MAP_FAILED)
            die("cannot map shared memory: %s", strerror(errno));
    return (char *)address;
}

static void unmap_view(struct chunk *chunk)
{
    pages_forget((uint64_t)chunk->view, (uint64_t)chunk->view + CHUNK);
    munmap(chunk->view, CHUNK);
}

static long ensure_chunk(struct task *task, struct shared *shared, struct file *file,
                         uint64_t offset, uint64_t file_size)
{
    for (struct chunk *chunk = shared->chunks; chunk; chunk = chunk->next)
        if (chunk->offset == offset)
            return 0;
    void *room = mmap((void *)(RANK_SPACE + RANK_PARTS * RANK_PART), CHUNK, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return -ENOMEM;
    struct chunk *chunk = allocate(sizeof *chunk);
    chunk->offset = offset;
    chunk->view = shared_map_pages(shared->segment, (uint64_t)room, CHUNK, PROT_READ | PROT_WRITE, offset);
    long error = offset < file_size ? load(task, file, chunk, 0, LESSER(CHUNK, file_size - offset), false) : 0;
    if (error) {
        unmap_view(chunk);
        free(chunk);
        return error;
    }
    chunk->next = shared->chunks;
    shared->chunks = chunk;
    return 0;
}

static long save_chunk(struct task *task, struct file *file, struct chunk *chunk, uint64_t size)
{
    for (uint64_t from = 0, to; from < size; from = GREATER(to, from + PAGE)) {
        for (to = from; to < size && to - from < WIRE_MAX_DATA; to += PAGE) {
            uint64_t hash = hash_page(chunk->view + to);
            if (hash == chunk->saved[to / PAGE])
                break;
            chunk->saved[to / PAGE] = hash;
        }
        long wanted = LESSER(to, size) - from;
        if (wanted && HOST(task, SYS_pwrite64, VALUE(file->host), INPUT(chunk->view + from, wanted),
                           VALUE(wanted), VALUE(chunk->offset + from)) != wanted) {
            for (; from < to; from += PAGE)
                chunk->saved[from / PAGE]++; /* still unsaved */
            return -EIO;
        }
    }
    return 0;
}

static long save(struct task *task, struct shared *shared, struct file *file, bool even_if_deleted)
{
    struct stat now;
    long error = HOST(task, SYS_fstat, VALUE(file->host), OUTPUT(&now, sizeof now));
    if (error || (!now.st_nlink && !even_if_deleted))
        return error;
    for (struct chunk *chunk = shared->chunks; chunk && !error; chunk = chunk->next)
        if (chunk->offset < (uint64_t)now.st_size)
            error = save_chunk(task, file, chunk, LESSER(CHUNK, now.st_size - chunk->offset));
    return error;
}

long shared_save(struct task *task, struct file *file)
{
    if (!writable(file) || !shared_exists(file))
        return 0;
    enter(task);
    long error = *find(file) ? save(task, *find(file), file, !task->rank->ending) : 0;
    pthread_mutex_unlock(&lock);
    return error;
}

void shared_reload(struct task *task, struct file *file, uint64_t offset, uint64_t size)
{
    enter(task);
    for (struct chunk *chunk = *find(file) ? (*find(file))->chunks : NULL; chunk; chunk = chunk->next) {
        uint64_t from = GREATER(offset, chunk->offset), to = LESSER(offset + size, chunk->offset + CHUNK);
        if (from < to)
            load(task, file, chunk, from - chunk->offset, to - chunk->offset, true);
    }
    pthread_mutex_unlock(&lock);
}

long shared_attach(struct task *task, struct file *file, uint64_t offset, uint64_t size,
                   struct attachment **attachment)
{
    struct stat now;
    long error = HOST(task, SYS_fstat, VALUE(file->host), OUTPUT(&now, sizeof now));
    if (error || offset + size > LARGEST_FILE)
        return error ?: -EOVERFLOW;
    enter(task);
    pthread_mutex_lock(&list_lock);
    struct shared **slot = find(file);
    if (!*slot) {
        *slot = allocate(sizeof **slot);
        **slot = (struct shared){.device = now.st_dev, .inode = now.st_ino,
                                 .segment = shmget(IPC_PRIVATE, LARGEST_FILE, 0)};
    }
    struct shared *shared = *slot;
    pthread_mutex_unlock(&list_lock);
    shared->attachments++;
    shared->writers += writable(file);
    file->references++;
    *attachment = allocate(sizeof **attachment);
    **attachment = (struct attachment){.shared = shared, .file = file};
    for (uint64_t at = ROUND_DOWN(offset, CHUNK); at < offset + size && !error; at += CHUNK)
        error = ensure_chunk(task, shared, file, at, now.st_size);
    pthread_mutex_unlock(&lock);
    if (error)
        shared_detach(task, *attachment);
    return error;
}

void shared_place(struct attachment *attachment, uint64_t address, uint64_t size, int protection,
                  uint64_t offset)
{
    shared_map_pages(attachment->shared->segment, address, size, protection, offset);
}

void shared_detach(struct task *task, struct attachment *attachment)
{
    struct shared *shared = attachment->shared;
    struct file *file = attachment->file;
    enter(task);
    if (writable(file) && !--shared->writers && !task->rank->finished)
        save(task, shared, file, file->references > 1);
    if (!--shared->attachments) {
        pthread_mutex_lock(&list_lock);
        *find(file) = shared->next;
        pthread_mutex_unlock(&list_lock);
        for (struct chunk *chunk; (chunk = shared->chunks); free(chunk)) {
            shared->chunks = chunk->next;
            unmap_view(chunk);
        }
        close(shared->segment);
        free(shared);
    }
    pthread_mutex_unlock(&lock);
    file_drop(task, file);
    free(attachment);
}
