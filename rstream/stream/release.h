/*
 * Hand-backs that a caller waits for: a pin, a shutdown, a close and the process's end. With the stream's lock, which
 * they drop while they wait.
 */
#pragma once

#include "rstream/stream/step.h"

/*
 * Waits for the hand-back to settle. False at the deadline. With NEVER it forces the hand-back, which waits for a
 * silent peer only for a time, and may then leave the stream engaged.
 */
bool stream_await_release(struct stream *stream, uint64_t deadline);
/* The first half of stream_pin, so that many streams can wait at once. */
void stream_begin_pin(struct stream *stream, enum reason reason);
/* Puts the stream on the kernel for good, and waits until it is there. */
void stream_pin(struct stream *stream, enum reason reason);
void stream_await_upgrade(struct stream *stream, enum direction direction);
/* A write waits while session_is_about_to_freeze. Returns whether there was such a moment, and it has passed. */
bool stream_await_freeze(struct stream *stream);
/* shutdown() for an engaged stream. */
int stream_shutdown(struct stream *stream, int how);
/* Before the kernel's shutdown() for any other. */
void stream_before_shutdown(struct stream *stream);
/* Before the program's last descriptor is closed. */
void stream_close(struct stream *stream);
/* Ends a hold. */
void stream_let_go(struct stream *stream);
/* The same with no lock, for a thread that is cancelled in its sleep. */
void stream_cancel_hold(void *pointer);

/* An exit waits for a peer only to spare it a needless reset, or to leave a relative a whole stream. */
#define EXIT_PATIENCE (50 * MILLISECOND)
#define SHARED_EXIT_PATIENCE SECOND

/* At an exit or exec: before it, after its hand-back has begun, at the last moment, and after an exec has failed. */
void stream_mark_for_exec(struct stream *stream);
void stream_await_exit(struct stream *stream, uint64_t began);
void stream_exit(struct stream *stream);
void stream_exec_failed(struct stream *stream);
