/* What follows each use of a link: counts, wake-ups, and now and then the governor's review. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"
#include "rstream/wait/batch.h"

/* A clock that costs a load: it is even, up to a tenth of a second behind, and 0 when no link has been used lately. */
extern _Atomic uint64_t recent_time;

/* A call on the link found `used_at` different from recent_time. */
void usage_note_use(struct stream *stream, enum direction direction);
/* It has written to shared memory, or a fabric has brought it bytes; see unread.h. */
void usage_note_unread(struct stream *stream);
/* tcp_info.c. What the link adds to SIOCOUTQ. */
uint64_t tcp_info_queued(struct stream *stream);
/* Corrects the kernel's answer to TCP_INFO. */
void tcp_info_add_link(struct stream *stream, void *info, size_t length);
/* When the service thread's loop has closed, or in a fork child. */
void usage_forget(void);

/* What follows each piece that the link has carried. */
static inline void usage_note_piece(struct stream *stream, enum direction direction, size_t bytes)
{
	_Atomic uint64_t *counter = direction == TX ? &stream->row->fast_sent : &stream->row->fast_received;

	check_held(&stream->lock);
	check(stream->session.link->written - stream->session.link->acked <= stream->session.link->window &&
	      link_unread(stream->session.link) <= stream->session.link->window);
	store_relaxed(counter, load_relaxed(counter) + bytes);
	stream->link_calls++;
	stream->reads_in_a_row = direction == RX ? stream->reads_in_a_row + 1 : 0;
	if (unlikely(stream->session.link->doorbells_due))
		stream_ring_peer(stream);
	if (unlikely(stream->used_at[direction] != load_relaxed(&recent_time)))
		usage_note_use(stream, direction);
	if (direction == TX)
		batch_after_publish(stream->session.link, &stream->metering.cost);
}
