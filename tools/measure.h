/* The two ends of one `fabsock bench` measurement. They are ordinary socket code, run under the preload. */
#pragma once

#include "rstream/base/common.h"

struct measurement {
	uint32_t complete;
	uint32_t fast; /* the kernel's counters show that it carried next to nothing */
	uint32_t reason; /* enum reason, when it is not fast */
	double median, p99, p999; /* round trips, in microseconds */
	double messages, bytes; /* a second */
};

/* Answers until the peer closes. */
void measure_serve(int fd);
/* Spends `duration` nanoseconds on each of the three figures. With `upgrade`, it stops if the stream stays slow. */
struct measurement measure(int fd, uint64_t duration, bool upgrade, void (*progress)(const char *step));
