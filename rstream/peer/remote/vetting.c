#include "rstream/peer/remote/vetting.h"

enum { MOST_WRONG_GUESSES = 4 };

/* A proxy on the same kernel may differ only in the low bits, and both ends should see that. */
static uint16_t half_of(uint32_t sequence, bool connector)
{
	return connector ? sequence : sequence ^ sequence >> 16;
}

void vetting_learn(struct vetting *vetting, bool connector, const struct syn_marks *marks, bool peer_can_know)
{
	vetting->connector = connector;
	vetting->knows = marks;
	vetting->demands = marks && peer_can_know;
	vetting->sequence = marks ? marks->sequence : 0;
}

uint32_t vetting_flags(const struct vetting *vetting)
{
	if (!vetting->knows)
		return 0;
	return SYN_SHOWN | (vetting->demands ? SYN_DEMANDED : 0) |
	       (uint32_t)half_of(vetting->sequence, vetting->connector) << SYN_HALF_SHIFT;
}

enum reason vetting_judge(struct vetting *vetting, uint32_t peers_flags)
{
	if (vetting->wrong_guesses == MOST_WRONG_GUESSES)
		return REASON_PROXY;
	if (!vetting->knows)
		return peers_flags & SYN_DEMANDED ? REASON_NO_PROOF : REASON_NONE;
	if (!(peers_flags & SYN_SHOWN))
		return vetting->demands ? REASON_NO_PROOF : REASON_NONE;
	if (peers_flags >> SYN_HALF_SHIFT == half_of(vetting->sequence, !vetting->connector))
		return REASON_NONE;
	vetting->wrong_guesses++;
	return REASON_PROXY;
}
