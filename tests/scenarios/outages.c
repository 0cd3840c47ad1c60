/* A connection that is cut, for good or for a while. */

#include "tests/scenarios/samples.h"

/* The anchor drops all that comes for it, as behind a firewall, and its packets leave as before. */
static void drop_packets(int fd, bool dropping)
{
	set_option(fd, IPPROTO_IP, IP_MINTTL, dropping ? UINT8_MAX - 1 : 0);
}

static bool is_answered(int fd, int timeout)
{
	send_pattern(fd, 1);
	if (!MUST(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, timeout)))
		return false;
	expect_pattern(fd, 1);
	return true;
}

enum { BY_INTERFACE = 1, BUSY = 2, ONE_PROBE = 4, USER_TIMEOUT = 8 };

static void cut(int fd, int how, bool cutting)
{
	if (how & BY_INTERFACE)
		set_loopback(!cutting);
	else
		drop_packets(fd, cutting);
}

static void sit_out_an_outage(int how)
{
	int fd = open_stream(NULL);

	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, how & ONE_PROBE ? 1 : 0);
	set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, 1);
	cut(fd, how, true);

	uint64_t end = clock_now() + 5 * SECOND;
	bool flowing = true;

	while (clock_left(end) && (!(how & BUSY) || (flowing = is_answered(fd, 1000))))
		pause_for(10 * MILLISECOND);
	/* A loaded machine may be late. */
	for (int tries = 0; flowing; tries++) {
		CHECK(tries < (how & BUSY ? 20 : 3));
		flowing = is_answered(fd, 300);
		pause_for(how & BUSY ? 200 * MILLISECOND : SECOND);
	}
	cut(fd, how, false);
	expect_pattern(fd, 1);
	expect_fast(fd);
	finish(fd);
}

/* TCP sends its first probe when the outage is over. */
static void idle_through_an_outage(int how)
{
	int fd = open_stream(NULL);

	set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
	set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 8);
	set_option(fd, IPPROTO_TCP, how & ONE_PROBE ? TCP_KEEPCNT : TCP_USER_TIMEOUT, how & ONE_PROBE ? 1 : 2000);
	drop_packets(fd, true);
	pause_for(4 * SECOND);
	drop_packets(fd, false);
	CHECK(poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 5000) == 0);
	CHECK(option_of(fd, IPPROTO_TCP, TCP_KEEPIDLE) == 8);
	round_trip(fd);
	finish(fd);
}

static void have_an_outage(int number)
{
	static const int ways[] = { 0,	       BUSY,	    BY_INTERFACE, BY_INTERFACE | BUSY, BUSY | ONE_PROBE,
				    ONE_PROBE, USER_TIMEOUT };

	if (ways[number] & BY_INTERFACE && !isolate_network())
		return;
	if (number < 5)
		sit_out_an_outage(ways[number]);
	else
		idle_through_an_outage(ways[number]);
}

SCENARIO(outage_stops_a_link_and_ends_no_connection)
{
	side_by_side(have_an_outage, 7);
}
