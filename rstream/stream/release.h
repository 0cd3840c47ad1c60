/* The end of an epoch. With the stream's lock. */
#pragma once

#include "rstream/stream/stream.h"

/* The program has closed the socket. The stream stays engaged if the anchor must outlive that. */
void release_for_close(struct stream *stream);
/* Ends the epoch now, with a reset if that is what it takes to be right. */
void release_by_force(struct stream *stream);

/* For the epoch's own steps. This one ends it once both directions are handed back. */
void release_stream(struct stream *stream);
/* What an urgent hand-back does with a stream that the anchor alone cannot serve. */
void release_remains(struct stream *stream);
void release_channel(struct stream *stream);
/* Makes the shutdowns that were waiting for a direction's hand-back. */
void release_shutdowns(struct stream *stream);
/* Moves the fast bytes so far into the report. */
void release_report(struct stream *stream);
