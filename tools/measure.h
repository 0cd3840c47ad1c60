/* The two ends of one `fabsock bench` measurement. They are ordinary socket code, run under the preload. */
#pragma once

#include "rstream/base/common.h"

enum { MEASURE_STREAMS = 32 };

struct measurement {
	uint32_t complete;
	uint32_t fast; /* the kernel's counters show that it carried next to nothing */
	uint32_t reason; /* enum reason, when it is not fast */
	double median, p99, p999; /* round trips, in microseconds */
	double messages, megabytes; /* a second */
	double requests; /* a second, with one under way on each of MEASURE_STREAMS streams */
	double request_cpu, bulk_cpu; /* of both ends: microseconds for a request, and seconds for a gigabyte */
};

/* Answers until the peer closes. Its further streams come to the listener. */
void measure_serve(int fd, int listener);
/* Spends `duration` nanoseconds on each of the four tests. With `upgrade`, it stops if the stream stays slow. */
struct measurement measure(int fd, uint64_t duration, bool upgrade, void (*progress)(const char *step));
