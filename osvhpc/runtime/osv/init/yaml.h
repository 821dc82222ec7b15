/* YAML as cloud-init's files use it: no anchors, tags or complex keys. Every scalar stays text. */
#pragma once

#include "util.h"

struct yaml {
    enum { YAML_NOTHING, YAML_TEXT, YAML_LIST, YAML_MAP } kind;
    int line;
    char *key;
    struct buffer text;
    struct yaml *first, *next;
};

/* NULL if TEXT is malformed, and then LINE and PROBLEM say where and how. */
struct yaml *yaml_parse(const char *text, int *line, const char **problem);
const struct yaml *yaml_find(const struct yaml *map, const char *key);
const char *yaml_text(const struct yaml *node); /* NULL unless it is text */
