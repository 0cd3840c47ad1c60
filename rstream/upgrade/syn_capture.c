#include "rstream/upgrade/syn_capture.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/net_tstamp.h>

#include "rstream/base/clock.h"
#include "rstream/base/sys.h"
#include "rstream/link/transport.h"
#include "rstream/stream/transfer.h"

enum { TRIES = 4, PARTS = 16 };
/* First writes that are captured in a row, and then the time for each further one. */
enum { EARLY_BURST = 256 };
static const uint64_t EARLY_INTERVAL = 2 * MILLISECOND;
/* In microseconds. A packet to a peer that is further away may well be sent twice, and the governor refuses that peer.
 */
enum { LONGEST_ROUND_TRIP = 5000 };

_Atomic bool syn_capture_was_sent;

bool syn_capture_is_wanted(void)
{
	return transport_any_can_leave_host() || meeting_is_wanted();
}

static bool has_key_file(void)
{
	static _Atomic uint64_t known_until;
	static _Atomic bool found;
	uint64_t now = clock_now();

	if (now >= known_until) {
		found = sys(faccessat, AT_FDCWD, settings_key_file(), F_OK) != -ENOENT;
		known_until = now + SECOND;
	}
	return found;
}

bool syn_capture_saves_syns(void)
{
	return meeting_is_wanted() || has_key_file();
}

/*
 * A search has the next write captured, but a subscriber makes none. So first writes are captured too, as far as that
 * costs a client of many short connections next to nothing.
 */
static bool captures_first_write(void)
{
	static _Atomic uint64_t paid_until;
	uint64_t now = clock_now(), paid = most(load_relaxed(&paid_until), now);

	if (user_has_asked(&settings, false))
		return true;
	if (paid > now + EARLY_BURST * EARLY_INTERVAL)
		return false;
	store_relaxed(&paid_until, paid + EARLY_INTERVAL);
	return true;
}

void syn_capture_arm(struct stream *stream)
{
	struct syn_capture *capture = &stream->capture;

	capture->owns_errors = true;
	if (!syn_capture_saves_syns())
		return;
	capture->tries = meeting_is_wanted() || captures_first_write() ? TRIES : 0;
	if (sys(setsockopt, stream->anchor.fd, IPPROTO_TCP, TCP_SAVE_SYN, &(int){ 1 }, sizeof(int)) == 0)
		capture->saver = SAVER_LIBRARY;
}

/* Until a search has shown otherwise, a peer on loopback is taken to be in this namespace. */
static bool is_worth_capturing(const struct stream *stream)
{
	struct tuple tuple;

	if (stream->policy.pin || stream_is_engaged(stream) || !stream->capture.owns_errors ||
	    share_pin_of(&stream->share))
		return false;
	return stream->phase == PHASE_SEEKING || !anchor_identify(stream->anchor.fd, &tuple) ||
	       !tuple_is_loopback(&tuple);
}

/*
 * How much of the write would leave at once and as one packet, or 0. A longer write is cut after a full segment, which
 * does not make Nagle's rule hold back the rest.
 */
static size_t fitting_length(const struct stream *stream, const struct transfer *transfer,
			     struct kernel_tcp_info *sender)
{
	int fd = stream->anchor.fd;

	if (transfer->flags & MSG_MORE || CALLS_IN_KERNEL(stream->kernel_calls, TX) || anchor_unsent(fd) ||
	    anchor_option(fd, IPPROTO_TCP, TCP_CORK, 0))
		return 0;
	/* Only now, with nothing left to acknowledge, does its count of bytes stand still. */
	*sender = anchor_info(fd);

	size_t length = transfer->total <= 2UL * sender->segment_size ? transfer->total : sender->segment_size;
	bool wanted = sender->shortest_round_trip <= LONGEST_ROUND_TRIP || stream->phase == PHASE_SEEKING ||
		      user_has_asked(&settings, false);

	return wanted && sender->state == TCP_ESTABLISHED && length <= sender->peer_window ? length : 0;
}

/* Returns the count, or a negative errno. */
static long send_stamped(int fd, const struct transfer *transfer, size_t length)
{
	union {
		struct cmsghdr header;
		char bytes[CMSG_SPACE(sizeof(uint32_t))];
	} control = { .header = { CMSG_LEN(sizeof(uint32_t)), SOL_SOCKET, SO_TIMESTAMPING } };
	struct iovec parts[PARTS];
	struct msghdr header = { .msg_iov = parts, .msg_control = &control, .msg_controllen = sizeof control };

	memcpy(CMSG_DATA(&control.header), &(uint32_t){ SOF_TIMESTAMPING_TX_SCHED }, sizeof(uint32_t));
	for (size_t i = 0; i < least(transfer->count, PARTS) && length; i++) {
		parts[i] = (struct iovec){ transfer->parts[i].iov_base, least(transfer->parts[i].iov_len, length) };
		length -= parts[header.msg_iovlen++].iov_len;
	}
	syn_capture_was_sent = true;
	return length ? -EMSGSIZE : sys(sendmsg, fd, &header, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/* An acknowledgement that left between the count and the write would have taken an IP id too. */
static void read_back(struct stream *stream, const struct kernel_tcp_info *before, size_t sent)
{
	struct syn_capture *capture = &stream->capture;
	struct packet_place place = { before->acked - 1, before->segments_out, sent };
	uint8_t packet[PACKET_HEADERS_SIZE];
	long length = anchor_receive(stream->anchor.fd, packet, sizeof packet, MSG_ERRQUEUE);
	bool is_news = !capture->sent_as.peer_port;

	stream_drain_errors(stream);
	capture->unsettled = before->acked + sent;
	if (length <= 0 || !packet_read_tuple(packet, length, sent, &capture->sent_as))
		return;
	if (stream->anchor.connector && packet_read_write(packet, length, &place, &capture->marks)) {
		uint32_t segments = (sent + before->segment_size - 1) / before->segment_size;

		is_news = capture->known = true;
		capture->certain = anchor_info(stream->anchor.fd).segments_out == before->segments_out + segments;
	}
	capture->tries = 0;
	if (stream->phase == PHASE_SEEKING && is_news) {
		stream->search.due = 0;
		stream_post(stream);
	}
}

/* Returns the count, 0 when the write suits no capture, or a negative errno that is its result. */
static long send_beginning(struct stream *stream, struct transfer *transfer)
{
	if (!stream->capture.tries || !is_worth_capturing(stream)) {
		stream->capture.tries = 0;
		return 0;
	}
	stream->capture.tries--;
	if (!transfer->parts || transfer->done)
		return 0;
	if (stream->capture.unsettled)
		stream_drain_errors(stream);

	struct kernel_tcp_info before;
	size_t length = fitting_length(stream, transfer, &before);
	long sent = length ? send_stamped(stream->anchor.fd, transfer, length) : 0;

	/* The kernel gives these out once. The program's own call will find any other error for itself. */
	if (sent <= 0)
		return sent == -ECONNRESET || sent == -ETIMEDOUT ? sent : 0;
	read_back(stream, &before, sent);
	transfer_advance(transfer, sent);
	transfer->piecewise = transfer_left(transfer);
	audit_count(&stream->audit, TX, sent);
	stream_warm(stream, sent);
	return sent;
}

long syn_capture_send(struct stream *stream, struct transfer *transfer)
{
	check_held(&stream->lock);
	stream->capture.sending = true;

	long sent = send_beginning(stream, transfer);

	if (sent >= 0 && transfer->done < transfer->total)
		sent = transfer_run(stream, transfer);
	stream->capture.sending = false;
	return sent;
}

void syn_capture_learn(struct stream *stream, const void *syn, size_t length)
{
	stream->capture.known |= packet_read_syn(syn, length, &stream->capture.marks);
}

/* The kernel gives a SYN out once, so one that the program has asked for is left to it. */
static void take_syn(struct stream *stream)
{
	uint8_t syn[PACKET_HEADERS_SIZE];
	socklen_t length = sizeof syn;

	if (stream->capture.saver != SAVER_PROGRAM &&
	    sys(getsockopt, stream->anchor.fd, IPPROTO_TCP, TCP_SAVED_SYN, syn, &length) == 0)
		syn_capture_learn(stream, syn, length);
}

const struct syn_marks *syn_capture_marks(struct stream *stream)
{
	struct syn_capture *capture = &stream->capture;
	bool doubtful = !capture->certain && stream->search.discovery.meeting.guesses;

	if ((!capture->known || doubtful) && stream->anchor.connector)
		capture->tries = capture->owns_errors ? TRIES : 0;
	else if (!capture->known)
		take_syn(stream);
	return capture->known ? &capture->marks : NULL;
}

void syn_capture_request(struct stream *stream)
{
	struct syn_capture *capture = &stream->capture;

	/* A stream that may upgrade has not used its error queue. But another holder would see our packet there. */
	if (share_is_contested(&stream->share) || (!capture->owns_errors && anchor_poll(stream->anchor.fd) & POLLERR))
		return;
	capture->owns_errors = true;
	capture->tries = TRIES;
}

bool syn_capture_settle(struct stream *stream)
{
	struct syn_capture *capture = &stream->capture;

	capture->tries = 0;
	if (!capture->unsettled)
		return true;
	if (anchor_info(stream->anchor.fd).acked < capture->unsettled)
		return false;
	stream_drain_errors(stream);
	capture->unsettled = 0;
	return true;
}
