/* The messages of one round. Sender and receiver each work them out from the seed, because
 * anything that they shared would order their threads and hide races from TSan. */
#ifndef PLAN_H
#define PLAN_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint64_t seed;
    uint64_t capacity; /* of the ring, or about that of the socket */
    unsigned count;
    unsigned large_one_in;
    bool has_giants; /* two messages too long for one call, of which the first is abandoned */
} plan;

typedef struct {
    const char *bytes;
    uint64_t length;
    unsigned abandon_at; /* the SHMT_AGAIN at which the sender gives up; 0 for never */
} message;

uint64_t next_random(uint64_t *state);

/* Call once, before any thread starts. */
void prepare_message_bytes(uint64_t capacity);
uint64_t longest_message(uint64_t capacity);
/* Both sides may abandon the same indexes, never the last one. */
message planned_message(const plan *, unsigned side, unsigned index);

#endif
