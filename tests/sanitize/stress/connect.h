/* Both ends of a connection, in one process. */
#ifndef CONNECT_H
#define CONNECT_H

#include "channel.h"

/* `transport` is "ring", "unix" or "tcp". `bytes` sizes a segment or a unix socket's buffer. */
void connect_ends(const char *transport, size_t bytes, uint64_t max_message_bytes,
                  shmt_channel *channels[2]);

#endif
