#include "rstream/peer/redirection.h"

#include "rstream/base/sys.h"
#include "rstream/peer/foreign.h"

/* SO_ORIGINAL_DST and IP6T_SO_ORIGINAL_DST, whose headers clash with libc's. */
enum { ORIGINAL_DESTINATION = 80 };

/* A sidecar listens for only a few streams at a time, and a rule that has caught one stream catches more. */
static bool has_met_sidecar;

/* Replaces the tuple's own end with what the client dialled. */
static bool undo_translation(int fd, struct tuple *tuple)
{
	bool ipv4 = IN6_IS_ADDR_V4MAPPED(&tuple->local);
	union {
		struct sockaddr_in v4;
		struct sockaddr_in6 v6;
	} dialled;

	if (sys(getsockopt, fd, ipv4 ? IPPROTO_IP : IPPROTO_IPV6, ORIGINAL_DESTINATION, &dialled,
		&(socklen_t){ sizeof dialled }))
		return false;
	tuple->local = ipv4 ? tuple_map(dialled.v4.sin_addr.s_addr) : dialled.v6.sin6_addr;
	tuple->local_port = ntohs(ipv4 ? dialled.v4.sin_port : dialled.v6.sin6_port);
	return true;
}

static bool client_is_here(const struct local_socket *ours, uint64_t since)
{
	struct tuple dialled = *ours->tuple;

	return undo_translation(ours->fd, &dialled) && !tuple_equals(&dialled, ours->tuple) &&
	       local_find_peer(&dialled, since, &(uint32_t){ 0 }, &(uint64_t){ 0 });
}

static bool sidecar_waits(const struct tuple *tuple)
{
	int fd = local_knock(tuple, true, &(struct ucred){ 0 });
	bool waits = fd >= 0;

	foreign_hang_up(&fd);
	return waits;
}

bool redirection_is_likely(const struct local_socket *ours, bool connector, uint64_t since)
{
	if (!connector)
		return client_is_here(ours, since);
	has_met_sidecar = has_met_sidecar || sidecar_waits(ours->tuple);
	return has_met_sidecar;
}
