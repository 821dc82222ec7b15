/* OSv has no cloud-init, and a guest has no YAML library, so this reads a seed disk's files. */
#include "init/yaml.h"

#include <stdlib.h>
#include <string.h>

#define DEEPEST 32

struct reader {
    const char *start, *at, *problem, *counted;
    int line, problem_line, depth;
};

static struct yaml *read_value(struct reader *in, int outer, bool under_key);

static bool is_blank(char letter)
{
    return !letter || letter == ' ' || letter == '\t' || letter == '\n';
}

static int line_of(struct reader *in)
{
    for (; in->counted < in->at; in->counted++)
        in->line += *in->counted == '\n';
    return in->line;
}

/* Reading goes on at the end of the text, where every loop stops. */
static void fail(struct reader *in, const char *problem)
{
    if (!in->problem)
        in->problem = problem, in->problem_line = line_of(in);
    in->at += strlen(in->at);
}

static int column(const struct reader *in)
{
    const char *start = in->at;
    while (start > in->start && start[-1] != '\n')
        start--;
    return *in->at ? in->at - start : -1;
}

/* "---" starts a document and "..." ends one, but only as the first word of a line. */
static bool at_marker(const struct reader *in, const char *marker)
{
    return after(in->at, marker) && is_blank(in->at[3]) && !column(in);
}

static void skip(struct reader *in)
{
    while (*(in->at += strspn(in->at, " \t\n")) == '#')
        in->at += strcspn(in->at, "\n");
    const char *start = in->at;
    while (start > in->start && (start[-1] == ' ' || start[-1] == '\t'))
        start--;
    if (*in->at && (start == in->start || start[-1] == '\n') && memchr(start, '\t', in->at - start))
        fail(in, "a tab indents this line; use spaces");
}

static struct yaml *create(struct reader *in, int kind)
{
    struct yaml *node = allocate(sizeof *node);
    node->kind = kind;
    node->line = line_of(in);
    buffer_add(&node->text, "", 0);
    return node;
}

/* One line break becomes a space, and each further one stays. */
static void fold(struct reader *in, struct buffer *text)
{
    int breaks = 0;
    for (; *in->at && is_blank(*in->at); in->at++)
        if (*in->at == '\n' && breaks++)
            buffer_add(text, "\n", 1);
    if (breaks == 1)
        buffer_add(text, " ", 1);
}

static void read_escape(struct reader *in, struct buffer *text)
{
    static const char names[] = "abtnvfre \"/\\", meanings[] = "\a\b\t\n\v\f\r\033 \"/\\", digits[] = "0123456789abcdef";
    const char *known = *++in->at ? strchr(names, *in->at) : NULL;
    int count = *in->at == 'x' ? 2 : *in->at == 'u' ? 4 : *in->at == 'U' ? 8 : 0;
    uint32_t code = 0;
    if (*in->at == '\n') { /* this break is dropped, but not the empty lines after it */
        while (*(in->at += 1 + strspn(in->at + 1, " \t")) == '\n')
            buffer_add(text, "\n", 1);
        return;
    }
    if (known) {
        buffer_add(text, meanings + (known - names), 1);
        in->at++;
        return;
    }
    for (int i = 1; i <= count; i++) {
        if (in->at[i] < '0' || !(known = strchr(digits, in->at[i] | 0x20)))
            return fail(in, "an escape lacks its digits");
        code = code << 4 | (known - digits);
    }
    if (*in->at == '0' || (count && !code))
        return fail(in, "text cannot hold a NUL; use base64");
    if (!count || code > 0x10ffff)
        return fail(in, "unknown escape; use single quotes");
    in->at += count + 1;
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    buffer_add(text, &(uint8_t){(more ? 0xff80 >> more : 0) | code >> 6 * more}, 1);
    while (more--)
        buffer_add(text, &(uint8_t){0x80 | (code >> 6 * more & 0x3f)}, 1);
}

static void read_quoted(struct reader *in, struct buffer *text)
{
    char quote = *in->at++;
    while (*in->at && (*in->at != quote || (quote == '\'' && in->at[1] == quote))) {
        if (in->at[strspn(in->at, " \t")] == '\n')
            fold(in, text);
        else if (*in->at == '\\' && quote == '"')
            read_escape(in, text);
        else
            in->at += *in->at == quote, buffer_add(text, in->at++, 1);
    }
    *in->at ? (void)in->at++ : fail(in, "a quote is not closed");
}

static bool ends_plain(const char *at, bool in_flow)
{
    return !*at || (*at == ':' && (is_blank(at[1]) || (in_flow && strchr(",[]{}", at[1])))) ||
           (in_flow && strchr(",[]{}", *at));
}

static struct yaml *read_scalar(struct reader *in, int outer, bool in_flow)
{
    struct yaml *node = create(in, YAML_TEXT);
    if (*in->at == '"' || *in->at == '\'') {
        read_quoted(in, &node->text);
        return node;
    }
    if (*in->at && (strchr("&*!%@`", *in->at) || (*in->at == '?' && (in_flow || is_blank(in->at[1])))))
        fail(in, "anchors, tags and complex keys are not read; quote the value if it is text");
    while (!ends_plain(in->at, in_flow)) {
        struct reader ahead = *in;
        ahead.at += strspn(in->at, " \t\n");
        bool breaks = memchr(in->at, '\n', ahead.at - in->at);
        if (ahead.at > in->at && (*ahead.at == '#' || ends_plain(ahead.at, in_flow) ||
                                  (breaks && !in_flow && column(&ahead) <= GREATER(outer, 0))))
            break;
        size_t size = GREATER(ahead.at - in->at, 1);
        breaks ? fold(in, &node->text) : (buffer_add(&node->text, in->at, size), (void)(in->at += size));
    }
    if (!node->text.size || !strcmp(node->text.data, "~") || !strcmp(node->text.data, "null"))
        node->kind = YAML_NOTHING;
    return node;
}

static struct yaml *read_block(struct reader *in, int outer)
{
    struct yaml *node = create(in, YAML_TEXT);
    bool folds = *in->at++ == '>', joinable = false;
    int indent = -1, breaks = 0;
    char ending = 0;
    for (; *in->at && strchr("+-123456789", *in->at); in->at++)
        *in->at < '0' ? (ending = *in->at) : (indent = GREATER(outer, 0) + *in->at - '0');
    for (in->at += strcspn(in->at, "\n"); *in->at;) {
        const char *line = in->at + 1;
        int spaces = strspn(line, " "), size = strcspn(line, "\n");
        breaks++;
        if (spaces < size && indent < 0)
            indent = GREATER(spaces, GREATER(outer, 0) + 1);
        if (spaces < size && spaces < indent)
            break;
        in->at = line + size;
        if (indent < 0 || size <= indent)
            continue;
        bool joins = folds && joinable && !is_blank(line[indent]);
        if (joins && breaks == 1)
            buffer_add(&node->text, " ", 1);
        for (breaks -= joins || !node->text.size; breaks; breaks--)
            buffer_add(&node->text, "\n", 1);
        buffer_add(&node->text, line + indent, size - indent);
        joinable = !is_blank(line[indent]);
    }
    breaks = ending == '+' ? breaks - !node->text.size : ending == '-' ? 0 : breaks && node->text.size;
    while (breaks-- > 0)
        buffer_add(&node->text, "\n", 1);
    return node;
}

static bool take_colon(struct reader *in)
{
    in->at += strspn(in->at, " \t");
    return *in->at == ':' && in->at++;
}

static struct yaml *read_flow(struct reader *in)
{
    skip(in);
    if (*in->at != '[' && *in->at != '{')
        return read_scalar(in, 0, true);
    char close = *in->at == '[' ? ']' : '}';
    struct yaml *node = create(in, close == ']' ? YAML_LIST : YAML_MAP), **slot = &node->first;
    in->at++;
    if (++in->depth > DEEPEST)
        fail(in, "it is nested too deeply");
    for (; skip(in), *in->at && *in->at != close; slot = &(*slot)->next) {
        if (*in->at == ',')
            fail(in, "nothing stands before this comma");
        *slot = read_flow(in);
        if (node->kind == YAML_MAP) {
            char *key = (*slot)->text.data;
            if ((*slot)->kind > YAML_TEXT)
                fail(in, "a key must be text");
            if (yaml_find(node, key))
                fail(in, "a key comes twice");
            (*slot = take_colon(in) ? read_flow(in) : create(in, YAML_NOTHING))->key = key;
        }
        if (skip(in), *in->at != close)
            *in->at == ',' ? (void)in->at++ : fail(in, "a comma or a closing bracket is missing");
    }
    *in->at ? (void)in->at++ : fail(in, "a bracket is not closed");
    in->depth--;
    return node;
}

static bool at_dash(const struct reader *in)
{
    return *in->at == '-' && is_blank(in->at[1]);
}

static struct yaml *read_collection(struct reader *in, int indent, struct yaml *key)
{
    struct yaml *node = create(in, key ? YAML_MAP : YAML_LIST), **slot = &node->first;
    if (++in->depth > DEEPEST)
        fail(in, "it is nested too deeply");
    while (*in->at || key) {
        in->at += !key;
        *slot = read_value(in, indent, key);
        if (key && yaml_find(node, key->text.data))
            fail(in, "a key comes twice");
        if (key)
            (*slot)->key = key->text.data, (*slot)->line = key->line;
        slot = &(*slot)->next;
        if (skip(in), column(in) > indent)
            fail(in, "this is indented wrongly, or needs quotes");
        if (column(in) < indent || (!key && !at_dash(in)) || at_marker(in, "...") || at_marker(in, "---"))
            break;
        if (key && (key = read_scalar(in, INT32_MAX, false), !take_colon(in)))
            fail(in, "a key and a colon are expected here");
    }
    in->depth--;
    return node;
}

static struct yaml *read_value(struct reader *in, int outer, bool under_key)
{
    int line = line_of(in);
    skip(in);
    int indent = column(in);
    bool beside_key = under_key && line == line_of(in);
    if (*in->at && at_dash(in) && !beside_key && indent > outer - under_key)
        return read_collection(in, indent, NULL);
    if (indent <= outer || at_marker(in, "..."))
        return create(in, YAML_NOTHING);
    if (*in->at == '[' || *in->at == '{')
        return read_flow(in);
    if (*in->at == '|' || *in->at == '>')
        return read_block(in, outer);
    struct yaml *scalar = read_scalar(in, outer, false);
    if (!take_colon(in))
        return scalar;
    if (beside_key || scalar->line != line_of(in))
        fail(in, "a value with a colon and a space in it needs quotes");
    return read_collection(in, indent, scalar);
}

struct yaml *yaml_parse(const char *text, int *line, const char **problem)
{
    char *clean = duplicate(after(text, "\xef\xbb\xbf") ?: text), *to = clean;
    for (const char *from = clean; *from; from++)
        if (*from != '\r' || from[1] != '\n')
            *to++ = *from == '\r' ? '\n' : *from;
    *to = 0;
    struct reader in = {.start = clean, .at = clean, .counted = clean, .line = 1};
    if (skip(&in), at_marker(&in, "---"))
        in.at += 3;
    struct yaml *root = read_value(&in, -1, false);
    bool ended = (skip(&in), at_marker(&in, "..."));
    if (ended)
        in.at += 3;
    if (skip(&in), *in.at)
        fail(&in, ended || at_marker(&in, "---") ? "only one document is read" : "this is indented wrongly");
    free(clean);
    *line = in.problem_line;
    return (*problem = in.problem) ? NULL : root;
}

const struct yaml *yaml_find(const struct yaml *map, const char *key)
{
    const struct yaml *item = map && map->kind == YAML_MAP ? map->first : NULL;
    while (item && (!item->key || strcmp(item->key, key)))
        item = item->next;
    return item;
}

const char *yaml_text(const struct yaml *node)
{
    return node && node->kind == YAML_TEXT ? node->text.data : NULL;
}
