/* /ranks: what OSv's /app lacks, namely a rank's own arguments, environment, streams, signals,
 * exit status and use of resources. */
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "routes.h"

/* Adding to the front of the list needs no lock, since a caller may hold its rank's. All else does. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(struct rank_record *) records;
static _Atomic uint64_t started;

void rank_list(struct rank_record *record, const char *label, const char *program)
{
    record->label = duplicate(label ?: "");
    record->program = duplicate(program ?: "");
    while (!atomic_compare_exchange_weak(&records, &record->next, record))
        continue;
    started++;
}

/* A persistent guest may serve any number of ranks in turn. */
static void forget_old_ranks(void)
{
    pthread_mutex_lock(&lock);
    for (struct rank_record *before = records, *record; before && (record = before->next);) {
        if (record->status != RUNNING && !record->expires)
            record->expires = started + RANKS_REMEMBERED;
        if (!record->expires || started < record->expires || !rank_forget(record)) {
            before = record;
            continue;
        }
        before->next = record->next;
        free(record->label);
        free(record->program);
        free(record);
    }
    pthread_mutex_unlock(&lock);
}

bool parse_inherited(const char *text, struct inherited *descriptor)
{
    uint64_t field[5];
    if (!parse_numbers(text, field, COUNT(field)) || field[0] > UINT16_MAX)
        return false;
    *descriptor = (struct inherited){field[0], field[1], field[2], field[3], field[4]};
    return true;
}

static void describe_usage(struct buffer *out, struct rank_record *record)
{
    struct rank_usage usage = rank_usage(record);
    buffer_print(out, "\"rank\": ");
    json_string(out, record->label);
    buffer_print(out, ", \"program\": ");
    json_string(out, record->program);
    buffer_print(out, ", \"cpu_nanoseconds\": %lu, \"memory_bytes\": %lu, \"read_bytes\": %lu, "
                      "\"written_bytes\": %lu, ",
                 usage.cpu_nanoseconds, usage.memory_bytes, usage.read_bytes, usage.written_bytes);
    if (usage.sent_bytes != NOT_COUNTED)
        buffer_print(out, "\"received_bytes\": %lu, \"sent_bytes\": %lu, ", usage.received_bytes,
                     usage.sent_bytes);
}

static void describe(struct buffer *out, struct rank_record *record, bool with_usage)
{
    int status = record->status;
    buffer_print(out, "{\"pid\": %d, ", record->pid);
    if (with_usage)
        describe_usage(out, record);
    buffer_print(out, "\"status\": ");
    if (status == RUNNING)
        buffer_print(out, "null}");
    else
        buffer_print(out, "%d}", shell_status(status));
}

static void start_rank(const struct request *request, struct response *response)
{
    uint64_t pid;
    if (!http_number(request, "pid", &pid) || !pid || pid > INT_MAX) {
        http_fail(response, 400, "give the proxy's pid");
        return;
    }
    forget_old_ranks();
    struct rank_record *record = allocate(sizeof *record);
    *record = (struct rank_record){.pid = pid, .status = RUNNING};
    rank_launch(record, request, response);
    if (response->status == 200) {
        rank_list(record, http_parameter(request, "rank"), http_parameter(request, "name"));
        describe(&response->body, record, false);
    }
}

static void list_ranks(const struct request *request, struct response *response)
{
    bool only_running = http_parameter(request, "running");
    const char *comma = "";
    forget_old_ranks(); /* for those that Open MPI's daemon has started */
    buffer_print(&response->body, "[");
    pthread_mutex_lock(&lock);
    for (struct rank_record *record = records; record; record = record->next) {
        if (only_running && record->status != RUNNING)
            continue;
        buffer_print(&response->body, "%s", comma);
        describe(&response->body, record, true);
        comma = ", ";
    }
    pthread_mutex_unlock(&lock);
    buffer_print(&response->body, "]");
}

static struct rank_record *record_of(uint64_t pid)
{
    struct rank_record *record = records;
    while (record && (uint64_t)record->pid != pid)
        record = record->next;
    return record;
}

struct rank_record *running_rank(uint64_t pid)
{
    pthread_mutex_lock(&lock);
    struct rank_record *record = record_of(pid);
    if (record && record->status != RUNNING)
        record = NULL;
    pthread_mutex_unlock(&lock);
    return record;
}

static struct rank_record *named(const struct request *request, struct response *response,
                                 const char *tail)
{
    uint64_t pid;
    const char *rest = parse_number(request->rest, &pid);
    struct rank_record *record = rest && !strcmp(rest, tail) ? record_of(pid) : NULL;
    if (!record)
        http_fail(response, 404, "no such rank");
    return record;
}

static void get_rank(const struct request *request, struct response *response)
{
    pthread_mutex_lock(&lock);
    struct rank_record *record = named(request, response, "");
    if (record)
        describe(&response->body, record, true);
    pthread_mutex_unlock(&lock);
}

static void signal_rank(const struct request *request, struct response *response)
{
    pthread_mutex_lock(&lock);
    struct rank_record *record = named(request, response, "/signal");
    uint64_t number;
    if (record && (!http_number(request, "number", &number) || number < 1 || number > 64))
        http_fail(response, 400, "give a signal from 1 to 64 as number");
    else if (record && record->status == RUNNING)
        rank_signal(record, number);
    pthread_mutex_unlock(&lock);
}

const struct route rank_routes[] = {
    {"POST", "/ranks", start_rank},
    {"GET", "/ranks", list_ranks},
    {"GET", "/ranks/*", get_rank},
    {"POST", "/ranks/*", signal_rank},
    {0},
};
