/* Every name of the read and write family, their odd arguments, and the options of socket(7) and tcp(7). */
#include <linux/sockios.h>
#include <sys/sendfile.h>
#include <sys/uio.h>

#include "tests/scenarios/samples.h"

ssize_t __recvfrom_chk(int fd, void *buffer, size_t length, size_t size, int flags, void *name, socklen_t *name_size);
int __ppoll_chk(struct pollfd *entries, nfds_t count, const struct timespec *limit, const sigset_t *mask, size_t size);

static uint8_t bytes[1 << 16];

SCENARIO(every_read_and_write_takes_the_fast_path_and_keeps_errno)
{
	int fd = open_stream(NULL);

	for (int way = 0; way < READ_WAYS; way++) {
		uint64_t before = kernel_received(fd);

		errno = EDOM;
		CHECK(write_by(way % WRITE_WAYS, fd, way, 1000) == 1000 && errno == EDOM);
		await_queued(fd, 1000);
		CHECK(read_by(way, fd, bytes, 2000) == 1000 && memcmp(bytes, pattern_at(way), 1000) == 0 &&
		      errno == EDOM);
		CHECK(!is_preloaded() || kernel_received(fd) == before);
	}
	finish(fd);
}

#ifdef __GLIBC__

SCENARIO(names_with_64_and_chk)
{
	int fd = open_loaded(), file = pattern_file();
	struct pollfd entry = { fd, POLLIN, 0 };
	struct iovec piece = { bytes, 100 };

	CHECK(__poll_chk(&entry, 1, 0, sizeof(entry)) == 1);
	CHECK(__ppoll_chk(&entry, 1, &(struct timespec){ 0 }, NULL, sizeof(entry)) == 1);
	CHECK(preadv64v2(fd, &piece, 1, -1, 0) == 100);
	CHECK(__recvfrom_chk(fd, bytes + 100, LOAD, LOAD, 0, NULL, NULL) == LOAD - 100);
	CHECK(memcmp(bytes, pattern_at(0), LOAD) == 0);
	CHECK(pwritev64v2(fd, &piece, 1, -1, 0) == 100 && sendfile64(fd, file, &(off64_t){ 100 }, 100) == 100);
	expect_pattern(fd, 200);
	int copy = MUST(fcntl64(fd, F_DUPFD, 20));

	expect_fast(copy);
	MUST(fcntl64(copy, F_SETFL, O_NONBLOCK));
	FAILS(read(fd, bytes, 1), EAGAIN);
	finish(fd);
}

static void overflow(int fd)
{
	close(STDERR_FILENO);
	__read_chk(fd, bytes, 2, 1);
}

SCENARIO(fortified_read_still_catches_an_overflow)
{
	int fd = open_loaded();

	CHECK(reap(in_child(overflow, fd)) == 128 + SIGABRT);
	carry_on(fd);
	finish(fd);
}

#endif

SCENARIO(recvmmsg_fills_messages_in_turn)
{
	int fd = open_stream(NULL);
	struct iovec pieces[4];
	struct mmsghdr messages[4];

	for (int i = 0; i < 4; i++) {
		pieces[i] = (struct iovec){ bytes + 100 * i, 100 };
		messages[i] = (struct mmsghdr){ .msg_hdr = { .msg_iov = &pieces[i], .msg_iovlen = 1 } };
	}
	FAILS(recvmmsg(fd, messages, 4, MSG_DONTWAIT, NULL), EAGAIN);
	send_pattern(fd, 250);
	await_queued(fd, 250);
	CHECK(recvmmsg(fd, messages, 4, MSG_WAITFORONE, NULL) == 3 && messages[1].msg_len == 100);
	CHECK(messages[2].msg_len == 50 && memcmp(bytes, pattern_at(0), 250) == 0);
	CHECK(sendmmsg(fd, messages, 2, 0) == 2 && messages[1].msg_len == 100);
	CHECK(recvmmsg(fd, messages, 2, MSG_WAITALL, &(struct timespec){ 100, 0 }) == 2);
	CHECK(sendmmsg(fd, messages, 0, 0) == 0 && memcmp(bytes, pattern_at(0), 200) == 0);
	finish(fd);
}

static void send_and_abort(int fd)
{
	send_pattern(fd, 100);
	await_queued(fd, 100);
	close(fd);
}

SCENARIO(reset_is_reported_once_after_the_bytes)
{
	int fd = open_stream(send_and_abort);

	send_pattern(fd, 100);
	CHECK(reap(peer) == 0);
	EVENTUALLY(kernel_state(fd) == TCP_CLOSE);
	expect_pattern(fd, 100);
	FAILS(read(fd, bytes, 1), ECONNRESET);
	expect_end(fd);
}

SCENARIO(bad_arguments_fail_and_lose_nothing)
{
	static struct iovec many[IOV_MAX + 1];
	struct iovec piece = { bytes, 1 }, huge = { bytes, (size_t)-1 };
	volatile int negative = -1;

	skip_if_sanitized();
	int fd = open_loaded(), file = pattern_file();

	FAILS(readv(fd, many, IOV_MAX + 1), EINVAL);
	FAILS(writev(fd, many, negative), EINVAL);
	FAILS(writev(fd, &huge, 1), EINVAL);
	FAILS(sendmsg(fd, &(struct msghdr){ .msg_iov = many, .msg_iovlen = IOV_MAX + 1 }, 0), EMSGSIZE);
	FAILS(pread(fd, bytes, 1, 0), ESPIPE);
	FAILS(preadv2(fd, &piece, 1, 0, 0), ESPIPE);
	FAILS(pwritev2(fd, &piece, 1, -1, 1 << 30), EOPNOTSUPP);
	FAILS(sendfile(fd, 999, NULL, 1), EBADF);
	FAILS(splice(fd, NULL, file, NULL, 1, 0), EINVAL);
	FAILS(shutdown(fd, 7), EINVAL);
	FAILS(listen(fd, 1), EINVAL);
	FAILS(recv(fd, bytes, 1, MSG_ERRQUEUE), EAGAIN);
	FAILS(recv(fd, bytes, 1, MSG_OOB), EINVAL);
	FAILS(setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, bytes, 1), EINVAL);
	FAILS(ioctl(fd, TIOCGWINSZ, bytes), ENOTTY);
	carry_on(fd);
	finish(fd);
}

SCENARIO(address_is_ignored_and_nowait_is_obeyed)
{
	struct sockaddr_in address;
	int fd = open_stream(NULL);

	MUST(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) }));
	FAILS(connect(fd, (struct sockaddr *)&address, sizeof(address)), EISCONN);
	FAILS(preadv2(fd, &(struct iovec){ bytes, 1 }, 1, -1, RWF_NOWAIT), EAGAIN);
	CHECK(sendto(fd, pattern_at(0), 100, MSG_EOR, (struct sockaddr *)&address, sizeof(address)) == 100);
	expect_pattern(fd, 100);
	finish(fd);
}

SCENARIO(sendfile_moves_the_files_position_and_stops_at_its_end)
{
	int fd = open_stream(NULL), file = pattern_file();

	MUST(ftruncate(file, 1500));
	MUST(lseek(file, 0, SEEK_SET));
	CHECK(sendfile(fd, file, NULL, 1000) == 1000 && lseek(file, 0, SEEK_CUR) == 1000);
	CHECK(sendfile(fd, file, NULL, 1000) == 500);
	CHECK(sendfile(fd, file, NULL, 1000) == 0);
	expect_pattern(fd, 1500);
	finish(fd);
}

enum { PIPEFUL = PATTERN_SPAN }; /* more than a window */

static void read_a_pipeful_late(int fd)
{
	pause_for(500 * MILLISECOND);
	expect_pattern(fd, PIPEFUL);
}

SCENARIO(splice_empties_the_pipe_across_a_hand_back)
{
	int fd = open_stream(read_a_pipeful_late), ends[2];

	MUST(pipe(ends));
	if (fcntl(ends[1], F_SETPIPE_SZ, PIPEFUL) < 0)
		skip("pipes may not be that large");
	CHECK(write(ends[1], pattern_at(0), PIPEFUL) == PIPEFUL);
	CHECK(splice(ends[0], NULL, fd, NULL, PIPEFUL + 1, 0) == PIPEFUL);
	CHECK(reap(peer) == 0);
}

SCENARIO(splice_at_an_empty_or_full_pipe_loses_nothing)
{
	int fd = open_loaded(), ends[2];

	MUST(pipe(ends));
	FAILS(splice(ends[0], NULL, fd, NULL, 100, SPLICE_F_NONBLOCK), EAGAIN);
	int size = MUST(fcntl(ends[1], F_SETPIPE_SZ, 4096));

	CHECK(write(ends[1], pattern_at(0), size) == size);
	FAILS(splice(fd, NULL, ends[1], NULL, 100, SPLICE_F_NONBLOCK), EAGAIN);
	expect_pattern(ends[0], size);
	CHECK(sendfile(ends[1], fd, NULL, 100) == 100 && read(ends[0], bytes, 100) == 100);
	CHECK(recv(fd, bytes + 100, LOAD - 100, MSG_WAITALL) == LOAD - 100 && memcmp(bytes, pattern_at(0), LOAD) == 0);
	close(ends[1]);
	CHECK(splice(ends[0], NULL, fd, NULL, 100, 0) == 0);
	finish(fd);
}

SCENARIO(splice_fills_a_pipe_that_the_kernel_has_spliced)
{
	int fd = open_loaded(), ends[2];

	MUST(pipe(ends));
	CHECK(vmsplice(ends[1], &(struct iovec){ bytes, 1 }, 1, 0) == 1 && read(ends[0], bytes, 1) == 1);
	CHECK(splice(fd, NULL, ends[1], NULL, LOAD, 0) == LOAD);
	expect_pattern(ends[0], LOAD);
	load(fd);
	CHECK(write(ends[1], "", 1) == 1 && splice(fd, NULL, ends[1], NULL, LOAD, 0) == LOAD);
	CHECK(read(ends[0], bytes, 1) == 1);
	expect_pattern(ends[0], LOAD);
	finish(fd);
}

SCENARIO(splice_needs_neither_vmsplice_nor_preadv2)
{
	static const unsigned denied[] = { SYS_vmsplice, SYS_preadv2 };
	int fd = open_stream(NULL), ends[2];
	uint64_t before = kernel_sent(fd);

	MUST(pipe(ends));
	for (size_t i = 0; i < ARRAY_LENGTH(denied); i++) {
		deny(denied[i], 0);
		CHECK(write(ends[1], pattern_at(0), LOAD) == LOAD);
		CHECK(splice(ends[0], NULL, fd, NULL, LOAD + 1, 0) == LOAD);
		expect_pattern(fd, LOAD);
	}
	CHECK(!is_preloaded() || kernel_sent(fd) == before);
	finish(fd);
}

static void expect_reset(int fd)
{
	FAILS(read(fd, bytes, 1), ECONNRESET);
}

SCENARIO(disconnected_socket_is_connected_again)
{
	int fd = open_stream(expect_reset);
	uint16_t port;

	MUST(connect(fd, &(struct sockaddr){ AF_UNSPEC, { 0 } }, sizeof(struct sockaddr)));
	CHECK(reap(peer) == 0);
	int listener = listen_on(FAMILY_IPV4, &port);
	struct sockaddr_in address = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };

	if (!(peer = MUST(fork())))
		_exit(echo(answer(listener)));
	MUST(connect(fd, (struct sockaddr *)&address, sizeof(address)));
	for (int i = 0; i < 2000; i++)
		round_trip(fd);
	finish(fd);
}

SCENARIO(registered_before_a_nonblocking_connect)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);
	struct sockaddr_in address = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) }, { 0 } };

	if (!(peer = MUST(fork())))
		_exit(echo(answer(listener)));
	int early = MUST(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0)), fd = MUST(dup(early));
	int set = MUST(epoll_create1(0));

	MUST(watch(set, EPOLL_CTL_ADD, early, EPOLLIN));
	FAILS(connect(fd, (struct sockaddr *)&address, sizeof(address)), EINPROGRESS);
	CHECK(poll(&(struct pollfd){ fd, POLLOUT, 0 }, 1, -1) == 1 && option_of(fd, SOL_SOCKET, SO_ERROR) == 0);
	set_nonblocking(fd, false);
	expect_fast(fd);
	load(fd);
	CHECK(ready(set, 0) == EPOLLIN);
	carry_on(early);
	finish(fd);
}

SCENARIO(both_ends_in_one_process_with_the_listeners_options)
{
	uint16_t port;
	int listener = listen_on(FAMILY_IPV4, &port);

	MUST(setsockopt(listener, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 0, 20000 }, sizeof(struct timeval)));
	int near = dial(FAMILY_IPV4, port), far = answer(listener);

	for (uint64_t before = UINT64_MAX;
	     before != kernel_received(far) && (is_preloaded() || before == UINT64_MAX);) {
		before = kernel_received(far);
		send_pattern(near, 100);
		await_queued(far, 100);
		expect_pattern(far, 100);
		send_pattern(far, 100);
		expect_pattern(near, 100);
	}
	FAILS(read(far, bytes, 1), EAGAIN);
	send_pattern(near, 100);
	close(near);
	await_queued(far, 100);
	expect_pattern(far, 100);
}

static void send_in_drips(int fd)
{
	for (int i = 0; i < 10; i++) {
		pause_for(2 * MILLISECOND);
		MUST(write(fd, pattern_at(10 * i), 10));
	}
}

SCENARIO(low_water_mark_holds_a_read_back_until_the_end)
{
	int fd = open_stream(send_in_drips);

	set_option(fd, SOL_SOCKET, SO_RCVLOWAT, 70);
	CHECK(read(fd, bytes, 70) == 70 && read(fd, bytes + 70, 70) == 30 && memcmp(bytes, pattern_at(0), 100) == 0);
	finish(fd);
}

SCENARIO(peek_offset_moves_on)
{
	int fd = open_loaded();

	if (setsockopt(fd, SOL_SOCKET, SO_PEEK_OFF, &(int){ 0 }, sizeof(int)))
		skip("the kernel has no SO_PEEK_OFF for TCP");
	await_queued(fd, LOAD);
	CHECK(recv(fd, bytes, 100, MSG_PEEK) == 100 && recv(fd, bytes + 100, 100, MSG_PEEK) == 100);
	CHECK(memcmp(bytes, pattern_at(0), 200) == 0);
	carry_on(fd);
	finish(fd);
}

static int control_type(int fd, size_t length, int flags)
{
	_Alignas(struct cmsghdr) char control[256];
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, length },
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };

	CHECK(recvmsg(fd, &message, flags) == (ssize_t)length);
	return CMSG_FIRSTHDR(&message) ? CMSG_FIRSTHDR(&message)->cmsg_type : -1;
}

SCENARIO(tcp_inq_comes_with_each_read)
{
	int fd = open_loaded();

	set_option(fd, IPPROTO_TCP, TCP_INQ, 1);
	CHECK(control_type(fd, LOAD, MSG_WAITALL) == TCP_CM_INQ);
	finish(fd);
}

SCENARIO(zero_copy_send_is_reported)
{
	int fd = open_stream(NULL);

	set_option(fd, SOL_SOCKET, SO_ZEROCOPY, 1);
	send_pattern(fd, 100);
	if (send(fd, pattern_at(100), 100, MSG_ZEROCOPY) < 0)
		skip("zero-copy memory is used up");
	expect_pattern(fd, 200);
	CHECK(poll(&(struct pollfd){ fd, 0, 0 }, 1, PATIENCE) == 1 && control_type(fd, 0, MSG_ERRQUEUE) == IP_RECVERR);
	finish(fd);
}

SCENARIO(send_queue_drains_although_the_peer_does_not_read)
{
	int fd = open_loaded(), queued;

	stop(peer);
	send_pattern(fd, 100);
	EVENTUALLY(MUST(ioctl(fd, SIOCOUTQ, &queued)) == 0 && queued == 0);
	CHECK(ioctl(fd, SIOCOUTQNSD, &queued) == 0 && queued == 0);
	kill(peer, SIGCONT);
	expect_pattern(fd, LOAD);
	expect_pattern(fd, 100);
	finish(fd);
}

SCENARIO(corked_bytes_leave_by_themselves)
{
	int fd = open_stream(NULL);

	set_option(fd, IPPROTO_TCP, TCP_CORK, 1);
	round_trip(fd);
	CHECK(option_of(fd, IPPROTO_TCP, TCP_CORK) == 1);
	finish(fd);
}

/* The write that would have pushed them out goes to the link, and the kernel's own timer takes 200 ms. */
SCENARIO(bytes_held_for_more_leave_at_the_upgrade)
{
	int fd = open_cold(tick_and_discard);
	uint64_t before;

	if (!is_preloaded())
		skip("nothing upgrades");
	hand_over(fd);
	do {
		MUST(read(fd, (char[64]){ 0 }, 64));
		before = kernel_taken(fd);
		MUST(send(fd, "", 1, MSG_MORE));
	} while (kernel_taken(fd) != before);
	CHECK(kernel_sent(fd) == before);
	MUST(shutdown(fd, SHUT_WR));
	EVENTUALLY(!MUST(read(fd, (char[64]){ 0 }, 64)));
	CHECK(reap(peer) == 0);
}

static _Atomic bool options_done;

static void *toggle_no_delay(void *argument)
{
	for (int fd = *(int *)argument, on = 0; !options_done; on = !on) {
		set_option(fd, IPPROTO_TCP, TCP_NODELAY, on);
		CHECK(option_of(fd, IPPROTO_TCP, TCP_NODELAY) == on);
	}
	return NULL;
}

/* A replay sets that option for a moment. */
SCENARIO(option_that_is_set_during_a_hand_back_keeps_its_value)
{
	for (uint64_t end = clock_now() + SECOND / 2; clock_left(end);) {
		int fd = open_stream(NULL);
		pthread_t thread;

		options_done = false;
		CHECK(pthread_create(&thread, NULL, toggle_no_delay, &fd) == 0);
		stop(peer);
		send_pattern(fd, LOAD);
		force_hand_back(fd);
		kill(peer, SIGCONT);
		carry_on(fd);
		options_done = true;
		join(thread);
		finish(fd);
	}
}

SCENARIO(options_survive_a_hand_back)
{
	int fd = open_cold(NULL);

	set_option(fd, SOL_SOCKET, SO_SNDBUF, 8192);
	set_option(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 1000);
	set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, 50000);
	expect_fast(fd);
	stop(peer);
	send_pattern(fd, LOAD);
	force_hand_back(fd);
	kill(peer, SIGCONT);
	carry_on(fd);
	CHECK(option_of(fd, SOL_SOCKET, SO_SNDBUF) == 2 * 8192 &&
	      option_of(fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT) == 1000);
	CHECK(option_of(fd, IPPROTO_TCP, TCP_USER_TIMEOUT) == 50000 && option_of(fd, IPPROTO_TCP, TCP_NODELAY) == 1);
	finish(fd);
}

static void send_and_linger(int fd)
{
	MUST(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ 1, 20 }, sizeof(struct linger)));
	send_pattern(fd, LOAD);
	MUST(close(fd));
}

SCENARIO(lingering_close_delivers)
{
	int fd = open_stream(send_and_linger);

	CHECK(reap(peer) == 0);
	expect_pattern(fd, LOAD);
	expect_end(fd);
}
