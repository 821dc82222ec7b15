/* Lets a parser run many times in one process although it frees nothing and may call die. */
#include <setjmp.h>
#include <stdarg.h>

#include "fuzz.h"

void *__real_realloc(void *memory, size_t size);
void __real_free(void *memory);

static void *blocks[1 << 20];
static size_t count;
static bool tracking;
static jmp_buf way_out;
static char last_words[512];

static void forget(void *memory)
{
    for (size_t i = count; tracking && memory && i--;)
        if (blocks[i] == memory) {
            blocks[i] = blocks[--count];
            return;
        }
}

void *__wrap_realloc(void *memory, size_t size)
{
    forget(memory);
    memory = __real_realloc(memory, size);
    if (tracking)
        blocks[count++] = memory;
    return memory;
}

void __wrap_free(void *memory)
{
    forget(memory);
    __real_free(memory);
}

void die(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_words, sizeof last_words, format, arguments);
    va_end(arguments);
    longjmp(way_out, 1);
}

void run_untidy(void (*body)(const void *input, struct buffer *), const void *input, struct buffer *description)
{
    tracking = true;
    if (setjmp(way_out))
        buffer_print(description, "died: %s", last_words);
    else
        body(input, description);
    forget(description->data);
    tracking = false;
    while (count)
        free(blocks[--count]);
}
