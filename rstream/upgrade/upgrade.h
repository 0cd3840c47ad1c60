/*
 * Takes busy streams from the kernel to a link. There are two ways up: the service threads search for each other and
 * one makes an offer (offer.c), or the program's own threads take a pooled link (pooled_upgrade.c). The stream calls on
 * both through its stream_upgrader.
 */
#pragma once

#include "rstream/stream/stream.h"

/* Once, before any stream. */
void upgrade_start(void);
/* No lock: starts the search for an upgrade if the stream, of this generation, may have one. It keeps errno. */
void upgrade_begin(struct stream *stream, uint64_t kernel_calls);
/* In a fork child: forgets this layer and all below it. */
void upgrade_forget(void);
