/* The input is all that a client sends. The description is all that the server answers. */
#include "fuzz.h"

#define SECRET "sesame"

struct client {
    struct stream stream;
    const char *data;
    size_t size, largest_read;
    struct buffer *answers;
};

static size_t served;

static ssize_t client_sends(struct stream *stream, void *to, size_t size)
{
    struct client *client = (struct client *)stream;
    size = LESSER(size, LESSER(client->size, client->largest_read));
    memcpy(to, client->data, size);
    client->data += size;
    client->size -= size;
    return size;
}

static bool client_takes(struct stream *stream, const void *data, size_t size)
{
    CHECK(after(data, "HTTP/1.1 "));
    buffer_add(((struct client *)stream)->answers, data, size);
    return true;
}

/* Answers with JSON of the path's rest, the parameters and the type, and then with the body. */
static void echo(const struct request *request, struct response *response)
{
    struct buffer *out = &response->body;
    uint64_t number;
    served++;
    http_free_list(http_list(request, "arg"));
    http_number(request, "pid", &number);
    buffer_print(out, "[");
    json_string(out, request->rest);
    for (size_t i = 0; i < 2 * request->parameter_count; i++) {
        buffer_print(out, ",");
        json_string(out, i % 2 ? request->parameters[i / 2].value : request->parameters[i / 2].name);
    }
    buffer_print(out, ",");
    json_string(out, request->content_type);
    buffer_print(out, "]\n");
    buffer_add(out, request->body, request->body_size);
}

static void serve(const char *data, size_t size, size_t largest_read, struct buffer *answers)
{
    static const struct route routes[] = {{"GET", "/os", echo}, {"GET", "/file/*", echo}, {"POST", "/*", echo}, {0}};
    struct client client = {{client_sends, client_takes}, data, size, largest_read, answers};
    buffer_add(answers, "", 0);
    http_serve(&client.stream, (const struct route *[]){routes, NULL}, SECRET);
}

void parse(const char *data, size_t size, struct buffer *description)
{
    struct buffer again = {0};
    served = 0;
    serve(data, size, SIZE_MAX, description);
    serve(data, size, 1 + size / 23, &again);
    CHECK(again.size == description->size && !memcmp(again.data, description->data, again.size));
    CHECK(!served || memmem(data, size, "Bearer " SECRET, strlen("Bearer " SECRET)));
    buffer_free(&again);
}
