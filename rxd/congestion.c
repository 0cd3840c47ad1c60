#include "rxd/congestion.h"

/* In packets. The least window still lets later packets expose a loss, so that it does not take a timeout. */
enum { FIRST_WINDOW = 32, LEAST_WINDOW = 8 };

#define FIRST_TIMEOUT (10 * MILLISECOND)

void congestion_init(struct congestion *congestion, size_t packet_size)
{
	congestion->packet_size = packet_size;
	congestion->window = FIRST_WINDOW * packet_size;
	congestion->threshold = SIZE_MAX;
}

void congestion_sample(struct congestion *congestion, uint64_t round_trip)
{
	uint64_t mean = congestion->round_trip, sample = larger(round_trip, 1);

	if (!mean) {
		congestion->round_trip = sample;
		congestion->variation = sample / 2;
		return;
	}
	congestion->variation = (3 * congestion->variation + larger(mean, sample) - smaller(mean, sample)) / 4;
	congestion->round_trip = (7 * mean + sample) / 8;
}

uint64_t congestion_timeout(const struct congestion *congestion, unsigned doublings)
{
	uint64_t timeout = congestion->round_trip + 4 * congestion->variation + ACK_DELAY;

	timeout = congestion->round_trip ? larger(timeout, TIMEOUT_MINIMUM) : FIRST_TIMEOUT;
	while (doublings-- && timeout < TIMEOUT_LIMIT)
		timeout *= 2;
	return smaller(timeout, TIMEOUT_LIMIT);
}

void congestion_acknowledged(struct congestion *congestion, size_t bytes, size_t useful)
{
	if (congestion->window >= useful)
		return;
	if (congestion->window < congestion->threshold) {
		congestion->window += bytes;
		return;
	}
	congestion->credit += bytes;
	if (congestion->credit >= congestion->window) {
		congestion->credit -= congestion->window;
		congestion->window += congestion->packet_size;
	}
}

void congestion_lost(struct congestion *congestion)
{
	congestion->window = larger(congestion->window / 10 * 7, LEAST_WINDOW * congestion->packet_size);
	congestion->threshold = congestion->window;
	congestion->credit = 0;
}

void congestion_collapse(struct congestion *congestion)
{
	congestion_lost(congestion);
	congestion->window = LEAST_WINDOW * congestion->packet_size;
}
