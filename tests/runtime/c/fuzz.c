/* Drives a fuzz target: by libFuzzer, or with inputs from standard input, each after its length. */
#include "fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct buffer description = {0};
    parse((const char *)data, size, &description);
    buffer_free(&description);
    return 0;
}

#ifndef LIBFUZZER
int main(void)
{
    for (uint32_t size; fread(&size, sizeof size, 1, stdin);) {
        char *data = malloc(size); /* no larger, so that a read past its end shows */
        struct buffer description = {0};
        CHECK(fread(data, 1, size, stdin) == size);
        parse(data, size, &description);
        buffer_free(&description);
        /* The first run has made libc's permanent allocations, so the second must leave none. */
        size_t allocated = __sanitizer_get_current_allocated_bytes();
        buffer_add(&description, "", 0);
        parse(data, size, &description);
        CHECK(write(1, &(uint32_t){description.size}, 4) == 4);
        CHECK(write(1, description.data, description.size) == (ssize_t)description.size);
        buffer_free(&description);
        CHECK(__sanitizer_get_current_allocated_bytes() <= allocated);
        free(data);
    }
    return 0;
}
#endif
