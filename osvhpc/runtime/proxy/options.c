/* The proxy's settings, as "NAME=VALUE" words. */
#include "proxy.h"

static char **words;
static size_t count;

void option_add(const char *word)
{
    words = resize(words, (count + 1) * sizeof *words);
    words[count++] = duplicate(word);
}

const char *option(const char *name, size_t index)
{
    for (size_t i = 0; i < count; i++) {
        const char *rest = after(words[i], name);
        if (rest && *rest == '=' && !index--)
            return rest + 1;
    }
    return NULL;
}

long option_number(const char *name, long otherwise)
{
    const char *value = option(name, 0);
    return value ? atol(value) : otherwise;
}
