/* /debug: the few operations on a process from which the agent makes a server for gdb. The request
 * is a struct debug_command and its data. The response is a 64-bit result and its data. */
#include <errno.h>
#include <string.h>

#include "debug.h"

static bool is_well_formed(const struct debug_command *command, size_t data_size)
{
    switch (command->operation) {
    case DEBUG_READ:
        return !data_size && command->size <= WIRE_MAX_DATA;
    case DEBUG_SET_REGISTERS:
        return data_size == command->size && data_size == sizeof(struct debug_thread);
    case DEBUG_RESUME:
    case DEBUG_DETACH:
        return data_size == command->size && data_size % sizeof(struct debug_action) == 0;
    default:
        return data_size == command->size && data_size <= WIRE_MAX_DATA;
    }
}

static void perform(const struct request *request, struct response *response)
{
    struct debug_command command = {0};
    struct buffer data = {0}, output = {0};
    if (request->body_size >= sizeof command)
        memcpy(&command, request->body, sizeof command);
    if (!command.process || !is_well_formed(&command, request->body_size - sizeof command)) {
        http_fail(response, 400, "give a command and its data");
        return;
    }
    buffer_add(&data, request->body + sizeof command, request->body_size - sizeof command); /* now aligned */
    struct rank_record *record = running_rank(command.process);
    int64_t result = command.operation != DEBUG_LIST ? debug_perform(&command, data.data, &output)
                     : record ? debug_list(record, &output) : -ESRCH;
    response->content_type = "application/octet-stream";
    buffer_add(&response->body, &result, sizeof result);
    buffer_add(&response->body, output.data, output.size);
    buffer_free(&output);
    buffer_free(&data);
}

const struct route debug_routes[] = {{"POST", "/debug", perform}, {0}};
