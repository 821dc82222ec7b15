/* As a program starts, its loader looks for libraries in hundreds of places. That is cheap on Linux,
 * but here each look is a round trip to the host. So the agent sends the results in advance. */
#include "fs/file.h"
#include "host/connection.h"
#include "routes.h"

#define BUCKETS 1024

/* As sent: a status, and a path that ends with a NUL. A mode of 0 says that nothing is there. */
struct answer {
    struct answer *next;
    struct stat status;
    const char *path;
};

struct stat_cache {
    struct stat_cache *next;
    struct buffer sent;
    struct answer *buckets[BUCKETS];
};

static struct stat_cache *all, *latest;

static unsigned bucket_of(const char *path, size_t size)
{
    unsigned hash = 0;
    while (size--)
        hash = hash * 31 + *path++;
    return hash % BUCKETS;
}

static const struct answer *find(const struct stat_cache *cache, const char *path, size_t size)
{
    const struct answer *answer = cache->buckets[bucket_of(path, size)];
    while (answer && (strncmp(answer->path, path, size) || answer->path[size]))
        answer = answer->next;
    return answer;
}

const struct stat *stat_cache_status(struct rank *rank, const char *path)
{
    const struct answer *answer = rank->stat_cache ? find(rank->stat_cache, path, strlen(path)) : NULL;
    return answer && answer->status.st_mode ? &answer->status : NULL;
}

bool stat_cache_absent(struct rank *rank, const char *path)
{
    const struct answer *answer;
    if (!rank->stat_cache || !strstr(strrchr(path, '/') ?: "", ".so"))
        return false;
    for (size_t size = strlen(path); size; size--)
        if ((!path[size] || path[size] == '/') && (answer = find(rank->stat_cache, path, size)))
            return !answer->status.st_mode;
    return false;
}

const struct stat_cache *stat_cache_latest(void)
{
    return latest;
}

/* A running rank may still use an older cache, so none is freed. A job's launches mostly send the
 * same one, which is then reused. */
void stat_cache_receive(const struct request *request, struct response *response)
{
    (void)response;
    for (latest = all; latest; latest = latest->next)
        if (latest->sent.size == request->body_size &&
            !memcmp(latest->sent.data, request->body, request->body_size))
            return;
    latest = allocate(sizeof *latest);
    latest->next = all;
    all = latest;
    buffer_add(&latest->sent, request->body, request->body_size);
    const char *at = latest->sent.data, *end = at + latest->sent.size;
    while (end - at > (long)sizeof(struct stat)) {
        struct answer *answer = allocate(sizeof *answer);
        memcpy(&answer->status, at, sizeof answer->status);
        size_t size = strlen(answer->path = at + sizeof answer->status);
        answer->next = latest->buckets[bucket_of(answer->path, size)];
        latest->buckets[bucket_of(answer->path, size)] = answer;
        at = answer->path + size + 1;
    }
}

long file_reach_host(struct task *task, struct file *file)
{
    if (file->host != NOT_OPENED)
        return 0;
    long host = HOST(task, SYS_openat, VALUE(AT_FDCWD), TEXT(file->image->path), VALUE(O_RDONLY));
    if (host >= 0)
        file->host = host;
    return LESSER(host, 0);
}
