/* A radix tree of a file's cached pages. Its cost follows the pages in it, not the file's size. */
#include "mm/page_cache.h"

#define BITS 6
#define SLOTS (1 << BITS)
#define TOP_SHIFT (5 * BITS)

struct page_tree {
    uint64_t used; /* a bit for each slot */
    void *slots[SLOTS];
};

static struct page_tree *set(struct page_tree *node, int shift, uint64_t index, struct cached_page *page)
{
    unsigned slot = index >> shift & (SLOTS - 1);
    node = node ?: allocate(sizeof *node);
    node->slots[slot] = shift ? (void *)set(node->slots[slot], shift - BITS, index, page) : page;
    node->used = (node->used & ~(1UL << slot)) | (uint64_t)(node->slots[slot] != NULL) << slot;
    if (node->used)
        return node;
    free(node);
    return NULL;
}

void page_tree_set(struct page_tree **tree, uint64_t index, struct cached_page *page)
{
    *tree = set(*tree, TOP_SHIFT, index, page);
}

static struct cached_page *next(struct page_tree *node, int shift, uint64_t index)
{
    unsigned first = index >> shift & (SLOTS - 1);
    for (uint64_t left = node->used >> first << first; left; left &= left - 1) {
        unsigned slot = __builtin_ctzl(left);
        struct cached_page *page =
            shift ? next(node->slots[slot], shift - BITS, slot == first ? index : 0) : node->slots[slot];
        if (page)
            return page;
    }
    return NULL;
}

struct cached_page *page_tree_next(struct page_tree *tree, uint64_t index)
{
    return tree && index < LARGEST_FILE / PAGE ? next(tree, TOP_SHIFT, index) : NULL;
}

struct cached_page *page_tree_find(struct page_tree *tree, uint64_t index)
{
    struct cached_page *page = page_tree_next(tree, index);
    return page && page->index == index ? page : NULL;
}
