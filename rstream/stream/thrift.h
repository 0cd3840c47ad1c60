/*
 * An upgrade toward another namespace or host costs as much as a few hundred calls gain. So where a service's
 * connections end soon after they grow busy, one moves only once it has outlived them; and where they live long, it
 * moves early. Many that live at once share their system calls, and need less long. With the stream's lock.
 */
#pragma once

#include "rstream/stream/stream.h"

/* For a busy stream. */
bool thrift_postpones(const struct stream *stream);
/* For a young one. */
bool thrift_hastens(struct stream *stream);
/* At the program's close. */
void thrift_note_life(const struct stream *stream);
