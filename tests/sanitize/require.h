/* Checks that no build flag turns off. */
#ifndef REQUIRE_H
#define REQUIRE_H

#include <stdio.h>
#include <stdlib.h>

#define REQUIRE(condition, ...)                                                                    \
    do {                                                                                           \
        if (condition) break;                                                                      \
        fprintf(stderr, "%s:%d: failed: %s: ", __FILE__, __LINE__, #condition);                    \
        fprintf(stderr, __VA_ARGS__);                                                              \
        fputc('\n', stderr);                                                                       \
        abort();                                                                                   \
    } while (0)

static inline void *allocate(size_t bytes) {
    void *block = malloc(bytes);
    REQUIRE(block, "no memory for %zu bytes", bytes);
    return block;
}

#endif
