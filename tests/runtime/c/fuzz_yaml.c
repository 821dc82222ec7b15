/* The description is the tree as JSON, or the line of the fault and the problem. */
#include "fuzz.h"

static void describe(const struct yaml *node, struct buffer *out)
{
    if (node->kind == YAML_NOTHING || node->kind == YAML_TEXT) {
        node->kind ? json_string(out, node->text.data) : buffer_print(out, "null");
        return;
    }
    buffer_print(out, node->kind == YAML_MAP ? "{" : "[");
    for (const struct yaml *item = node->first; item; item = item->next) {
        CHECK(!item->key == (node->kind == YAML_LIST));
        if (item->key) {
            CHECK(yaml_find(node, item->key) == item);
            json_string(out, item->key);
            buffer_print(out, ":");
        }
        describe(item, out);
        buffer_print(out, "%s", item->next ? "," : "");
    }
    buffer_print(out, node->kind == YAML_MAP ? "}" : "]");
}

static void read_text(const void *text, struct buffer *description)
{
    const char *problem;
    int line, lines = 1;
    const struct yaml *root = yaml_parse(text, &line, &problem);
    for (const char *at = text; *at; at++)
        lines += *at == '\n' || *at == '\r';
    CHECK(root ? !problem : problem && line >= 1 && line <= lines);
    root ? describe(root, description) : buffer_print(description, "line %d: %s", line, problem);
}

void parse(const char *data, size_t size, struct buffer *description)
{
    char *text = strndup(data, size);
    run_untidy(read_text, text, description);
    free(text);
}
