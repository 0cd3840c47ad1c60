#include "rstream/upgrade/sizing.h"

#include <sys/resource.h>

#include "rstream/base/clock.h"
#include "rstream/base/space.h"
#include "rstream/base/sys.h"
#include "rstream/link/budget.h"
#include "rstream/link/fabric/fabric.h"
#include "rstream/peer/local.h"

/* A program that has set a size of its own keeps it. */
static uint32_t largest_window(const struct stream *stream, uint32_t usual)
{
	return usual == LINK_WINDOW && !stream->options.largest_window ? local_largest_window() : usual;
}

static uint32_t largest_ring(void)
{
	uint32_t ring = sizes_largest_ring(settings.memory, budget_used);

	/* The provider may buffer as much again, and the streams need their share too. */
	return space_has_private_room(16 * (size_t)ring) ? ring : LINK_WINDOW;
}

static uint32_t largest_locked_ring(void)
{
	struct rlimit limit = { 0 };

	sys(prlimit64, 0, RLIMIT_MEMLOCK, NULL, &limit);
	return sizes_largest_ring(limit.rlim_cur, fabric_locked_memory());
}

static bool may_use_nic(void)
{
	for (unsigned i = 0; i < settings.transport_count; i++)
		if (settings.transports[i].path == PATH_HARDWARE || settings.transports[i].path == PATH_OFI)
			return true;
	return false;
}

void sizing_announce(const struct stream *stream, struct message *seek)
{
	seek->trunk_shift = __builtin_ctz(largest_window(stream, seek->number));
	if (!may_use_nic())
		return;
	seek->ring_shift = __builtin_ctz(largest_ring());
	seek->locked_ring_shift = __builtin_ctz(largest_locked_ring());
}

static uint32_t smaller(uint32_t ours, uint8_t their_shift)
{
	return least(ours, UINT64_C(1) << least(their_shift, 32));
}

static uint32_t agree_on_ring(const struct link_spec *request, const struct message *seek)
{
	enum fabric_rings rings = fabric_rings_of(request->transport, request->anchor);
	uint32_t ring = rings == RINGS_BEHIND_SLOTS ? LINK_WINDOW : smaller(largest_ring(), seek->ring_shift);

	return rings == RINGS_LOCKED ? least(ring, smaller(largest_locked_ring(), seek->locked_ring_shift)) : ring;
}

struct sizes sizing_choose(const struct stream *stream, const struct link_spec *request, const struct message *seek)
{
	uint64_t round_trip = anchor_info(stream->anchor.fd).shortest_round_trip * MICROSECOND;
	uint32_t window = smaller(largest_window(stream, request->window), seek->trunk_shift);

	if (transport_is_bundled(request->transport))
		return sizes_for_bundled(round_trip, request->window, window);
	return sizes_for_nic(round_trip, request->window, (struct sizes){ window, agree_on_ring(request, seek) });
}

bool sizing_takes_window(const struct stream *stream, const struct message *offer)
{
	return offer->trunk_shift && offer->number > LINK_WINDOW && !(offer->number & (offer->number - 1)) &&
	       offer->number <= largest_window(stream, LINK_WINDOW);
}
