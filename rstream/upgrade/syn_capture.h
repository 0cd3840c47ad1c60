/*
 * How each end learns the marks of its connection's SYN, to prove itself outside its network namespace.
 *
 * The accepting end has the kernel save the SYN. The connecting end sends one of the program's writes with a request
 * for a timestamp, and reads the packet back from the error queue. While it lies there the socket shows POLLERR, and a
 * retransmission may put a copy there later; socket/syn_capture_filter.h hides both.
 * Either end of a connection that is redirected to a sidecar reads a packet back too, for its translated addresses.
 *
 * With the stream's lock, except where a comment says otherwise.
 */
#pragma once

#include "rstream/stream/stream.h"

/* Set ahead of the process's first capture. Until then no wait has one to hide. */
extern _Atomic bool syn_capture_was_sent;

/* No lock: whether the settings let a stream leave its network namespace. */
bool syn_capture_is_wanted(void);
/* If so: whether there is a folder or a key file. Without either, nothing is asked of the kernel. */
bool syn_capture_saves_syns(void);
/* For a socket that the program has just made, if captures are wanted. */
void syn_capture_arm(struct stream *stream);
/* No lock: whether a write should come by syn_capture_send. */
static inline bool syn_capture_is_due(const struct syn_capture *capture)
{
	return capture->tries || capture->sending;
}
/* transfer_run, for a write that is due; its beginning is the capture, if it suits one. */
long syn_capture_send(struct stream *stream, struct transfer *transfer);
/* For a search: the marks, or NULL and another try at the next writes. */
const struct syn_marks *syn_capture_marks(struct stream *stream);
/* For a search: has one of the next writes captured. */
void syn_capture_request(struct stream *stream);
/* Learns from a SYN that the program has read. */
void syn_capture_learn(struct stream *stream, const void *syn, size_t length);
/* Before an epoch: ends the capturing. False while a copy may still come. */
bool syn_capture_settle(struct stream *stream);
