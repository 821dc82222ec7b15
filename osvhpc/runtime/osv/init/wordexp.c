/* A command's words: OSv has no shell to split them or to put variables in. */
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "init/boot_script.h"

char *text_print(const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return duplicate(text);
}

void words_add(char ***list, const char *word)
{
    size_t count = 0;
    while (*list && (*list)[count])
        count++;
    *list = resize(*list, (count + 2) * sizeof **list);
    (*list)[count] = word ? duplicate(word) : NULL;
    (*list)[count + 1] = NULL;
}

char **words_split(const char *text)
{
    char **words = NULL, *word = duplicate(text), quote = 0;
    words_add(&words, NULL);
    while (*(text += strspn(text, " \t\n"))) {
        char *to = word;
        for (; *text && (quote || !strchr(" \t\n", *text)); text++) {
            if (*text == '\\' && quote != '\'' && text[1] && strchr("\\\"'", text[1]))
                *to++ = *++text;
            else if (quote ? *text == quote : *text == '"' || *text == '\'')
                quote = quote ? 0 : *text;
            else
                *to++ = *text;
        }
        *to = 0;
        words_add(&words, word);
    }
    free(word);
    if (quote)
        http_free_list(words);
    return quote ? NULL : words;
}

/* The length of the $NAME or ${NAME} that TEXT starts with, or 0. */
static size_t variable(const char *text, const char **value)
{
    bool braced = *text == '$' && text[1] == '{';
    size_t start = 1 + braced, end = start;
    while (*text == '$' && (isalnum((unsigned char)text[end]) || text[end] == '_'))
        end++;
    if (end == start || (braced && text[end] != '}'))
        return 0;
    char *name = strndup(text + start, end - start);
    *value = getenv(name) ?: "";
    free(name);
    return end + braced;
}

/* As packages/mpm/cmdline.py does it: a word that is $NAME alone becomes the value's words. */
void words_expand(char ***list, const char *word)
{
    struct buffer text = {0};
    const char *value;
    char **parts;
    if (*word && variable(word, &value) == strlen(word) && (parts = words_split(value))) {
        for (char **part = parts; *part; part++)
            words_add(list, *part);
        http_free_list(parts);
        return;
    }
    for (size_t size; *word; word += size ?: 1)
        (size = variable(word, &value)) ? buffer_add(&text, value, strlen(value)) : buffer_add(&text, word, 1);
    words_add(list, text.data ?: "");
    buffer_free(&text);
}
