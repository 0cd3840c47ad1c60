/* Go without cgo starts its threads by clone. They become libc's threads, so that the library has its storage in them.
 */
#pragma once

#include "rewrite/go/entry.h"

/* Before Go's runtime starts. */
bool go_threads_prepare(void);
/* In place of runtime.clone's call. Returns a negative errno, or else 1: Go looks only at the sign. */
long go_threads_start(const struct go_frame *frame);
/* Ends a thread that was started so, and returns in any other. */
void go_threads_exit(void);
