/* The sizes that several layers, and both ends, must agree on. */
#pragma once

enum {
	LINK_WINDOW = 256 << 10, /* the most that a writer may be ahead of the peer's application */
	LINK_LARGEST_WINDOW = 4 << 20, /* on a trunk over a long path */
	LINK_LARGEST_RING = 8 << 20, /* of a trunk's carrier */
	LINK_SMALLEST_WINDOW = 4 << 10,
	CACHE_LINE = 64,
	SHM_HEADER_SIZE = 4096,
	FABRIC_TOKEN_SIZE = 16, /* of the secret that lets a link on a fabric in */
	MAILBOX_LARGEST = 128 << 10,
	PEER_STREAMS = 1 << 14, /* between two processes */
	PEER_DOORBELLS = 30, /* threads or epoll sets of one process that wait on one peer */
};
