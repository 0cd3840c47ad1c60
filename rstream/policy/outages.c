#include "rstream/policy/outages.h"

#include "rstream/base/clock.h"

enum { MOST_DOUBLINGS = 5 };

/* A trial is longer than a stream waits for its link. Failures that are further apart than MEMORY are unrelated. */
static const uint64_t FIRST_WAIT = 2 * SECOND, TRIAL = 5 * SECOND, MEMORY = 300 * SECOND;

static struct outage *find(struct outages *outages, const struct in6_addr *host)
{
	for (struct outage *at = outages->entries; at < outages->entries + MOST_OUTAGES && at->failures; at++)
		if (IN6_ARE_ADDR_EQUAL(&at->host, host))
			return at;
	return NULL;
}

/* The first free entry, or else the one whose wait ends first. */
static struct outage *replace(struct outages *outages, const struct in6_addr *host)
{
	struct outage *chosen = outages->entries;

	for (struct outage *at = chosen; at < outages->entries + MOST_OUTAGES; at++)
		if (at->until < chosen->until)
			chosen = at;
	*chosen = (struct outage){ .host = *host };
	return chosen;
}

enum outage_verdict outages_ask(struct outages *outages, const struct in6_addr *host, uint64_t now)
{
	struct outage *outage = find(outages, host);

	if (!outage || outage->mended)
		return OUTAGE_NONE;
	if (now < outage->until)
		return OUTAGE_WAIT;
	outage->until = now + TRIAL;
	return OUTAGE_TRIAL;
}

/* Mending keeps the count, since a path that drops only large packets lets every link connect. */
void outages_note_failure(struct outages *outages, const struct in6_addr *host, uint64_t began, uint64_t now)
{
	struct outage *outage = find(outages, host) ?: replace(outages, host);

	if (now > outage->until + MEMORY)
		outage->failures = 0;
	else if (began < outage->failed_at)
		return;
	outage->until = now + (FIRST_WAIT << least(outage->failures++, MOST_DOUBLINGS));
	outage->failed_at = now;
	outage->mended = false;
}

void outages_note_mended(struct outages *outages, const struct in6_addr *host, uint64_t began)
{
	struct outage *outage = find(outages, host);

	if (outage && began >= outage->failed_at)
		outage->mended = true;
}
