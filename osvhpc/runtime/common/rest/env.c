/* /env: the guest's own environment, which programs started through /app inherit. */
#include <stdlib.h>
#include <unistd.h>

#include "routes.h"

static void list_variables(const struct request *request, struct response *response)
{
    (void)request;
    buffer_print(&response->body, "[");
    for (char **entry = environ; entry && *entry; entry++) {
        if (entry != environ)
            buffer_print(&response->body, ", ");
        json_string(&response->body, *entry);
    }
    buffer_print(&response->body, "]");
}

static void get_variable(const struct request *request, struct response *response)
{
    const char *value = getenv(request->rest);
    if (value)
        json_string(&response->body, value);
    else
        http_fail(response, 400, "no such variable");
}

static void set_variable(const struct request *request, struct response *response)
{
    const char *value = http_parameter(request, "val");
    if (!value || setenv(request->rest, value, 1))
        http_fail(response, 400, "give a variable's name in the path and its value as val");
}

static void unset_variable(const struct request *request, struct response *response)
{
    if (unsetenv(request->rest))
        http_fail(response, 400, "give a variable's name in the path");
}

const struct route env_routes[] = {
    {"GET", "/env", list_variables},
    {"GET", "/env/*", get_variable},
    {"POST", "/env/*", set_variable},
    {"DELETE", "/env/*", unset_variable},
    {0},
};
