/* What the kernel's counters would say if it carried the link's bytes too. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* What the link adds to SIOCOUTQ. */
uint64_t tcp_info_queued(struct stream *stream);
/* Corrects the kernel's answer to TCP_INFO. */
void tcp_info_add_link(struct stream *stream, void *info, size_t length);
