/* The kernel's tcp_info, of which glibc knows only the beginning. An older kernel leaves the later fields as they are.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Times since an event are in milliseconds, and round trips in microseconds. */
struct kernel_tcp_info {
	uint8_t state, congestion, retransmits, probes, backoff, unused_bytes[11];
	uint32_t segment_size, unused_size, packets_out, unused_counts[4];
	uint32_t last_data_sent, last_ack_sent, last_data_received, last_ack_received, path_mtu, threshold, round_trip;
	uint32_t unused_words[12];
	uint64_t acked, received;
	uint32_t segments_out, segments_in, not_sent, shortest_round_trip, unused_rates[12];
	uint64_t sent;
	uint32_t unused_repeats[5], peer_window;
};

_Static_assert(offsetof(struct kernel_tcp_info, acked) == 120 && offsetof(struct kernel_tcp_info, peer_window) == 228,
	       "as in linux/tcp.h");
