#include "rstream/peer/mailbox.h"

#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/base/sys.h"

bool mailbox_create(struct peer *peer)
{
	int fd = shared_create("fabsock-mailbox", sizeof(struct mailbox));
	bool made = fd >= 0 && mailbox_take(peer, fd) &&
		    peer_send_with(peer, &(struct message){ .type = MESSAGE_MAILBOX }, fd);

	hidden_close(&fd);
	return made;
}

bool mailbox_take(struct peer *peer, int fd)
{
	if (peer->mailbox || fd < 0)
		return false;
	peer->mailbox = shared_map(fd, sizeof(struct mailbox));
	return peer->mailbox;
}

static void ring(int fd)
{
	if (fd >= 0)
		sys(sendto, fd, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL, NULL, 0);
}

bool mailbox_take_doorbell(struct peer *peer, uint32_t number, int *fd)
{
	int domain = 0;

	if (number >= PEER_DOORBELLS || peer->doorbells[number].peer_fd >= 0)
		return false;
	/* Anything else could lead our byte into a connection of the program's. */
	if (*fd >= 0 &&
	    (sys(getsockopt, *fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){ sizeof domain }) || domain != AF_UNIX))
		return false;
	lock(&peer->lock);
	peer->deaf |= *fd < 0;
	peer->doorbells[number].peer_fd = *fd;
	ring(*fd); /* for what happened while it was on its way */
	*fd = -1;
	unlock(&peer->lock);
	return true;
}

void mailbox_close(struct peer *peer)
{
	for (unsigned i = 0; i < PEER_DOORBELLS; i++) {
		hidden_close(&peer->doorbells[i].fd);
		hidden_close(&peer->doorbells[i].unsent);
		hidden_close(&peer->doorbells[i].peer_fd);
	}
	if (peer->mailbox)
		shared_unmap(peer->mailbox);
	peer->mailbox = NULL;
}

bool mailbox_ring(struct peer *peer, uint32_t doorbells, uint64_t peer_handle)
{
	uint32_t slot = peer_slot_number(peer_handle);
	bool woke = false;

	for (doorbells &= (UINT32_C(1) << PEER_DOORBELLS) - 1; doorbells; doorbells &= doorbells - 1) {
		unsigned number = __builtin_ctz(doorbells);
		struct mailbox_entry *entry = &peer->mailbox->entries[number][!peer->side];

		entry->slots[slot / 64] |= UINT64_C(1) << slot % 64;
		entry->groups |= UINT64_C(1) << slot / 64 / MAILBOX_GROUP;
		if (!entry->asleep || !atomic_exchange(&entry->asleep, 0))
			continue;
		/* The attached stream keeps the socket open, so the peer is woken with no lock that it could preempt.
		 */
		lock(&peer->lock);
		int fd = peer->doorbells[number].peer_fd;

		unlock(&peer->lock);
		ring(fd);
		woke = true;
	}
	return woke;
}
