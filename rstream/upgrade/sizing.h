/* Agreeing on the sizes of a stream's window on a trunk, and of the trunk's rings. With the stream's lock. */
#pragma once

#include "rstream/policy/sizes.h"
#include "rstream/stream/stream.h"

/* Adds what this end allows to a seek, whose `number` is the usual window. */
void sizing_announce(const struct stream *stream, struct message *seek);
/* At the end that offers, with the transport prepared. The request has the usual window. */
struct sizes sizing_choose(const struct stream *stream, const struct link_spec *request, const struct message *seek);
/* Whether the offer has a window above the usual ones, which this end allows. */
bool sizing_takes_window(const struct stream *stream, const struct message *offer);
