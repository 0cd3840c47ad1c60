/*
 * How early a service's streams leave the kernel, from how long its earlier ones lived. A service is an address and
 * port that connections are made to; on other hosts only the port counts. Lives are counted in calls.
 */
#pragma once

#include "rstream/base/settings.h"
#include "rstream/base/tuple.h"

enum {
	FIRST_COUNT = 8, /* a stream with fewer calls never makes its service busy */
	THRESHOLD_NEVER = UINT16_MAX,
	MOST_SERVICES = 64,
};

/* So many bytes heat a stream as much as a call. */
enum { BYTES_AS_ONE_CALL = 16 << 10 };

/* Zeroed, it knows nothing. */
struct history {
	uint64_t heard_at;
	/* On this host. */
	uint32_t calls; /* of all its streams together */
	uint16_t life_sum; /* a moving sum of the last lives */
	uint16_t lives;
	uint16_t searches; /* since the last that found a new peer */
	uint16_t waste; /* rises with pooled links that carried next to nothing */
	/* In another namespace or on another host. */
	uint32_t life, overlap; /* moving averages, or 0; the overlap is how many others end during a life */
	uint32_t ended;
	uint32_t misses; /* early searches in a row that led to no link */
};

struct services {
	struct service {
		struct in6_addr address;
		uint16_t port;
		bool connector;
		struct history history;
	} entries[MOST_SERVICES];
};

/* Whether the user has asked for links, so that no policy keeps a stream on the kernel. `eager`: by a socket option. */
static inline bool user_has_asked(const struct settings *given, bool eager)
{
	bool names_fabric =
		given->transport_named && (given->transport_count > 1 || given->transports[0].path != PATH_SHM);

	return eager || names_fabric || given->upgrade_after_named || given->require;
}

/* The service that was heard of longest ago may have to make room. */
struct history *services_find(struct services *services, const struct tuple *tuple, bool connector);

/* On this host: after how many calls a stream does each of these. */
struct thresholds {
	uint16_t ask; /* asks the known peers for a pooled link */
	uint16_t answer; /* grants such a request */
	uint16_t search; /* looks for a peer that is not known yet */
};

/* `ports` is any number that both ends of the connection compute alike, so that they search for the same ones. */
struct thresholds history_thresholds(const struct history *history, uint32_t ports, uint64_t now);
void history_add_calls(struct history *history, uint64_t calls, uint64_t now);
void history_add_search(struct history *history);
void history_add_new_peer(struct history *history);
/* A stream has closed. `on_link` of its calls were carried by a link. */
void history_add_life(struct history *history, uint64_t calls, uint64_t on_link, bool took_pooled_link);

/*
 * Elsewhere an upgrade costs as much as a few hundred calls gain. So where connections end soon after they grow busy,
 * one moves only once it has outlived them; and where they live long, it moves early. Many that live at once on a trunk
 * share their system calls, and need less long.
 */
struct remote_life {
	uint64_t calls, on_link;
	uint32_t ports;
	uint32_t ended_before; /* the history's `ended` when the stream was young */
	bool on_trunk; /* as an upgrade would be */
	bool searched_early;
};

bool history_postpones(const struct history *history, const struct remote_life *busy);
bool history_hastens(const struct history *history, const struct remote_life *young);
void history_add_remote_life(struct history *history, const struct remote_life *closed, uint64_t now);
