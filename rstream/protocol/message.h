/* The control channel's messages: all of one size, little-endian. docs/formats/control.md describes them. */
#pragma once

#include "rstream/base/limits.h"
#include "rstream/base/settings.h"
#include "rstream/protocol/card.h"
#include "rstream/protocol/iomap.h"
#include "rstream/protocol/notice.h"
#include "rstream/protocol/seal.h"

enum { MESSAGE_VERSION = 2, MESSAGE_SIZE = 160 };

enum {
	SEEK_INSISTS = 1 << 0, /* the stream's user has asked for a link */
	SEEK_MEETS = 1 << 1, /* between hosts: the sender has a folder to meet in */
	OFFER_GOVERNED = 1 << 2, /* either end may leave a link that does not pay */
	SEEK_SHOWS = 1 << 3, /* in one namespace: the sender has put its socket into the set of proofs, if it can */
	SEEK_BELIEVES = 1 << 4, /* in one namespace: it has found the receiver's there */
	SYN_SHOWN =
		1 << 8, /* between hosts: the flags' upper bits are the sender's half of the SYN's sequence number */
	SYN_DEMANDED = 1 << 9, /* and the sender believes no peer that does not show the other half */
};

enum { SYN_HALF_SHIFT = 16 };

/* What admits a peer to a link. It crosses the control channel as it is, so the receiver checks every field. */
struct fabric_invitation {
	uint8_t token[FABRIC_TOKEN_SIZE];
	uint8_t unused[44];
	struct seal_terms terms;
};

enum message_type {
	MESSAGE_MAILBOX, /* same host: carries the channel's shared page */
	MESSAGE_DOORBELL, /* same host: carries the socket that rings doorbell `number` */
	MESSAGE_SEEK, /* this end of a connection is mine and busy; `from` is 1 if it connected; `number` is its largest
			 window */
	MESSAGE_REFUSE, /* to a seek: there will be no offer, for `reason` */
	MESSAGE_OFFER, /* from the end that connected: a link of window `number`; on shm it carries the memory */
	MESSAGE_ACCEPT,
	MESSAGE_DECLINE, /* to an offer or an accept: the link was never used */
	MESSAGE_NOTICE,
	MESSAGE_TRUNK, /* the trunk with this token listens at port `number` or has this `card`, has `from` bytes under
			  way or delivered, or has ended for `reason` */
	MESSAGE_UNPROVEN, /* same host: the last word to one that has knocked, and is not admitted */
	MESSAGE_KNOCK, /* same host: the first seek, which carries the set of proofs; `to` is its token */
	MESSAGE_LINK_REQUESTS, /* same host: carries the table of link requests */
	MESSAGE_POOLED, /* same host: carries the memory of pooled link `number`, whose window is `from` */
	MESSAGE_POOLED_GONE, /* pooled link `number` will not be lent again */
	MESSAGE_INVITATION, /* to the lanes of riowrite; only for a socket that has RDMA_IOMAPSIZE */
	MESSAGE_PROOFS, /* same host: asks the end that knocked for a new set of proofs, or carries it as a knock does
			 */
	MESSAGE_TYPES,
};

struct message {
	uint8_t version, type;
	uint16_t reason;
	uint32_t number;
	uint64_t to, from; /* the stream's handles at the receiver and at the sender */
	union {
		struct __attribute__((packed)) {
			uint8_t local[16], peer[16]; /* the connection as the sender sees it */
			uint64_t inode; /* of the sender's socket, in the same namespace; or a meeting's token */
			uint16_t local_port, peer_port;
			union __attribute__((packed)) {
				struct __attribute__((packed)) {
					uint32_t transports[MAX_TRANSPORTS]; /* seek: their codes, then zeros */
					uint8_t ring_shift; /* seek: log2 of the largest ring for a new trunk */
					uint8_t locked_ring_shift; /* the same in locked memory */
				};
				struct __attribute__((packed)) {
					uint32_t transport;
					struct fabric_invitation invitation;
				};
			};
			uint8_t trunk_shift; /* log2 of the trunk's window in an offer, of the largest on a trunk in a
						seek; or 0 */
			uint8_t trunk_is_up;
			uint8_t seal_kinds; /* seek: the enum seal_kind that the sender allows */
			uint32_t flags;
		};
		struct notice notice;
		struct iomap_invitation iomap;
		struct {
			uint8_t token[FABRIC_TOKEN_SIZE];
			struct card card;
		};
		uint8_t bytes[MESSAGE_SIZE - 24];
	};
};

_Static_assert(sizeof(struct message) == MESSAGE_SIZE, "the message's layout is the wire format");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the wire format is little-endian");
