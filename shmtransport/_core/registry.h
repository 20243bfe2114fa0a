/* The channels of this process, for two things that no call on a channel can do itself.
 *
 * A forked child must drop their sockets, or the peers would never see this process die.
 * And whoever only polls a descriptor needs a thread to look out for the peer's death.
 */
#ifndef SHMT_REGISTRY_H
#define SHMT_REGISTRY_H

#include "channel.h"

void shmt_register(shmt_channel *);
/* Also closes the channel's descriptors. */
void shmt_unregister(shmt_channel *);
/* From now on, the socket turns readable once the peer is lost. Returns 0 or an errno. */
int shmt_watch(shmt_channel *);

void shmt_close_descriptor(int *descriptor);

#endif
