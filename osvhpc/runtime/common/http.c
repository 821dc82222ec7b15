/* A small HTTP/1.1 server: parsing, the secret, and routing. */
#include "http.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_HEAD (64 * 1024)
#define MAX_BODY (64 * 1024 * 1024)
#define MAX_PARAMETERS (1 << 20)

struct head {
    char *method, *target;
    const char *authorization, *content_type;
    uint64_t content_length;
    bool has_length;
};

void json_string(struct buffer *buffer, const char *text)
{
    buffer_add(buffer, "\"", 1);
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ')
            buffer_print(buffer, "\\u%04x", *text);
        else
            buffer_add(buffer, text, 1);
    }
    buffer_add(buffer, "\"", 1);
}

void http_fail(struct response *response, int status, const char *message)
{
    response->status = status;
    response->body.size = 0;
    buffer_print(&response->body, "{\"message\": ");
    json_string(&response->body, message);
    buffer_print(&response->body, ", \"code\": %d}", status);
}

const char *http_parameter(const struct request *request, const char *name)
{
    for (size_t i = 0; i < request->parameter_count; i++)
        if (!strcmp(request->parameters[i].name, name))
            return request->parameters[i].value;
    return NULL;
}

bool http_number(const struct request *request, const char *name, uint64_t *value)
{
    const char *end = parse_number(http_parameter(request, name), value);
    return end && !*end;
}

char **http_list(const struct request *request, const char *name)
{
    char **list = allocate((request->parameter_count + 1) * sizeof *list);
    for (size_t i = 0, count = 0; i < request->parameter_count; i++)
        if (!strcmp(request->parameters[i].name, name))
            list[count++] = duplicate(request->parameters[i].value);
    return list;
}

void http_free_list(char **list)
{
    for (char **item = list; item && *item; item++)
        free(*item);
    free(list);
}

static int hex_digit(char c)
{
    if (c >= '0' && c <= '9')
        return c - '0';
    c |= 0x20;
    return c >= 'a' && c <= 'f' ? c - 'a' + 10 : -1;
}

static char *decode(char *text, bool plus_is_space)
{
    char *to = text;
    for (const char *from = text; *from; from++) {
        if (*from == '%' && hex_digit(from[1]) >= 0 && hex_digit(from[2]) >= 0) {
            *to++ = hex_digit(from[1]) * 16 + hex_digit(from[2]);
            from += 2;
        } else {
            *to++ = plus_is_space && *from == '+' ? ' ' : *from;
        }
    }
    *to = 0;
    return text;
}

/* False if there are too many. */
static bool add_parameters(struct request *request, char *form)
{
    for (char *value; (value = strsep(&form, "&"));) {
        if (!*value)
            continue;
        if (request->parameter_count == MAX_PARAMETERS)
            return false;
        char *name = strsep(&value, "=");
        size_t index = request->parameter_count++;
        if (!(index & (index - 1))) /* the list doubles at each power of two */
            request->parameters = resize(request->parameters, (2 * index + 1) * sizeof(struct parameter));
        request->parameters[index] =
            (struct parameter){decode(name, true), value ? decode(value, true) : ""};
    }
    return true;
}

static char *trim(char *text)
{
    text += strspn(text, " \t");
    for (char *end = text + strlen(text); end > text && strchr(" \t", end[-1]);)
        *--end = 0;
    return text;
}

/* A length that might be misread would turn part of the body into the next request. */
static bool parse_length(const char *text, struct head *head)
{
    const char *end = head->has_length ? NULL : parse_number(text, &head->content_length);
    head->has_length = true;
    return end && !*end;
}

static bool parse_head(char *text, struct head *head)
{
    char *line = strsep(&text, "\r");
    head->method = strsep(&line, " ");
    head->target = strsep(&line, " ");
    if (!line || !after(line, "HTTP/1."))
        return false;
    for (char *value; (value = strsep(&text, "\r"));) {
        value += *value == '\n';
        const char *name = strsep(&value, ":");
        if (!value || strpbrk(name, " \t"))
            return false;
        value = trim(value);
        if (!strcasecmp(name, "authorization"))
            head->authorization = value;
        else if (!strcasecmp(name, "content-type"))
            head->content_type = value;
        else if (!strcasecmp(name, "transfer-encoding"))
            return false;
        else if (!strcasecmp(name, "content-length") && !parse_length(value, head))
            return false;
    }
    return head->content_length <= MAX_BODY;
}

/* Takes the same time wherever the first wrong character is. */
static bool authorized(const char *header, const char *secret)
{
    const char *given = after(header, "Bearer ");
    if (!secret)
        return true;
    if (!given || !*secret || strlen(given) != strlen(secret))
        return false;
    unsigned difference = 0;
    for (size_t i = 0; secret[i]; i++)
        difference |= given[i] ^ secret[i];
    return !difference;
}

static const char *match(const char *pattern, const char *path)
{
    size_t size = strcspn(pattern, "*");
    if (strncmp(pattern, path, size))
        return NULL;
    path += size;
    return pattern[size] || !*path || !strcmp(path, "/") ? path : NULL;
}

static void dispatch(struct head *head, struct buffer *body, const struct route *const *tables,
                     struct response *response)
{
    struct request request = {.method = head->method, .content_type = head->content_type,
                              .body = body->data, .body_size = body->size};
    /* A copy, since decoding changes it, and curl gives this type also to a file that it uploads. */
    char *form = duplicate(after(head->content_type, "application/x-www-form-urlencoded") ? body->data : "");
    bool has_nul = strstr(head->target, "%00") || strstr(form, "%00"); /* it would cut a text short */
    char *query = head->target;
    const char *path = decode(strsep(&query, "?"), false);
    bool sound = !has_nul && add_parameters(&request, query) && add_parameters(&request, form);

    const struct route *found = NULL;
    for (; *tables && !found; tables++)
        for (const struct route *route = *tables; route->path && !found; route++)
            if (!strcmp(route->method, head->method) && (request.rest = match(route->path, path)))
                found = route;
    if (!sound)
        http_fail(response, 400, "the path or a field holds %00, or there are more than 1048576 fields");
    else if (found)
        found->handle(&request, response);
    else
        http_fail(response, 404, "no such route");
    free(request.parameters);
    free(form);
}

static bool fill(struct stream *stream, struct buffer *input)
{
    char block[8192];
    ssize_t size = stream->read(stream, block, sizeof block);
    if (size > 0)
        buffer_add(input, block, size);
    return size > 0;
}

/* Moves SIZE bytes from the stream to BODY, or with no BODY forgets them. */
static bool take(struct stream *stream, struct buffer *input, size_t size, struct buffer *body)
{
    for (;;) {
        size_t part = LESSER(size, input->size);
        if (body)
            buffer_add(body, input->data, part);
        buffer_drop(input, part);
        if (!(size -= part))
            return true;
        if (!fill(stream, input))
            return false;
    }
}

static bool respond(struct stream *stream, const struct response *response)
{
    struct buffer text = {0};
    buffer_print(&text, "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %zu\r\n\r\n",
                 response->status, response->status < 400 ? "OK" : "Error",
                 response->content_type, response->body.size);
    buffer_add(&text, response->body.data, response->body.size);
    bool sent = stream->write(stream, text.data, text.size);
    buffer_free(&text);
    return sent;
}

static bool serve_one(struct stream *stream, struct buffer *input,
                      const struct route *const *tables, const char *secret)
{
    const char *end = NULL;
    while (!input->size || (!(end = memmem(input->data, LESSER(input->size, MAX_HEAD), "\r\n\r\n", 4)) &&
                            input->size < MAX_HEAD))
        if (!fill(stream, input))
            return false;
    struct buffer text = {0}, body = {0};
    if (end) {
        buffer_add(&text, input->data, end - input->data);
        buffer_drop(input, text.size + 4);
    }

    struct head head = {.authorization = "", .content_type = ""};
    struct response response = {.status = 200, .content_type = "application/json"};
    bool sound = end && strlen(text.data) == text.size && parse_head(text.data, &head);
    bool allowed = sound && authorized(head.authorization, secret);
    bool whole = !sound || take(stream, input, head.content_length, allowed ? &body : NULL);
    if (!sound)
        http_fail(&response, 400, "malformed request, a head above 64 KiB, or a body without a length or above 64 MiB");
    else if (!allowed)
        http_fail(&response, 401, "the job's secret is missing or wrong");
    else if (whole)
        dispatch(&head, &body, tables, &response);
    bool more = whole && respond(stream, &response) && sound;
    buffer_free(&text);
    buffer_free(&body);
    buffer_free(&response.body);
    return more;
}

void http_serve(struct stream *stream, const struct route *const *tables, const char *secret)
{
    struct buffer input = {0};
    while (serve_one(stream, &input, tables, secret))
        continue;
    buffer_free(&input);
}
