/* The buffers of streams on a trunk. They count against FABSOCK_MEMORY and space.h. Any thread. */
#pragma once

#include "rstream/protocol/frame.h"

/* One that holds at least `needed` bytes, which the window allows. Its `bytes` are NULL without memory. */
struct byte_ring buffer_get(size_t needed, uint32_t window);
/* An empty one is fine too. */
void buffer_put(struct byte_ring buffer);
/* In a fork child. */
void buffer_forget(void);
