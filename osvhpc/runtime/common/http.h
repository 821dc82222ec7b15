/* A small HTTP/1.1 server for one connection at a time. */
#pragma once

#include <sys/types.h>

#include "util.h"

struct stream {
    ssize_t (*read)(struct stream *, void *, size_t); /* 0 or less ends the connection */
    bool (*write)(struct stream *, const void *, size_t);
};

struct parameter {
    char *name, *value;
};

struct request {
    const char *method;
    const char *rest; /* the decoded path after the route's prefix */
    struct parameter *parameters; /* from the query, then from a form body */
    size_t parameter_count;
    const char *content_type, *body;
    size_t body_size;
};

struct response {
    int status;
    const char *content_type;
    struct buffer body;
};

/* A path that ends in '*' takes all that starts so. Tables end with an empty entry. */
struct route {
    const char *method, *path;
    void (*handle)(const struct request *, struct response *);
};

/* Answers requests until the stream ends. TABLES ends with NULL. With no SECRET, all may ask. */
void http_serve(struct stream *stream, const struct route *const *tables, const char *secret);

const char *http_parameter(const struct request *request, const char *name);
/* Every value of NAME, copied, in a NULL-ended list for http_free_list. */
char **http_list(const struct request *request, const char *name);
void http_free_list(char **list);
bool http_number(const struct request *request, const char *name, uint64_t *value);

void http_fail(struct response *response, int status, const char *message);
void json_string(struct buffer *buffer, const char *text);
