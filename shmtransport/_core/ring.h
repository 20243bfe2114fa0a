/* A channel over two single-producer, single-consumer rings in one segment. */
#ifndef SHMT_RING_H
#define SHMT_RING_H

#include "channel.h"
#include "segment.h"

/* Maps the segment as side 0 or 1. Returns 0 or an errno. */
int shmt_ring_map(shmt_segment *, int descriptor, size_t size, unsigned side);
/* Call once both sides have mapped it. Takes over the segment and the socket, unless it fails. */
shmt_channel *shmt_ring_open(shmt_segment *, int socket, uint64_t max_message_bytes);

#endif
