/* rxd's reliability core, on a simulated network with a simulated clock. */
#include "rxd/flow.h"
#include "tests/lib/unit.h"

enum { PACKET = 1000, BODY = PACKET - PACKET_HEADER_SIZE, CAPACITY = 200000, TIMES_KEPT = 64 };

#define TIME_LIMIT (3600 * SECOND)

/* Chances are in percent. */
struct weather {
	unsigned loss, duplication, reordering;
	unsigned queue;
	uint64_t delay, jitter;
	uint64_t spacing; /* a bottleneck: the time that each packet takes, behind a queue of `queue` packets */
};

struct datagram {
	struct list link;
	uint64_t arrival;
	struct end *to;
	size_t length;
	uint8_t bytes[PACKET];
};

struct end {
	struct flow flow;
	struct end *peer;
	bool started, paused, finishes, finished;
	size_t to_write, written, read;
	uint64_t link_free;
	unsigned data_packets;
	uint64_t data_times[TIMES_KEPT];
};

static struct world {
	struct weather weather;
	unsigned seed, retries;
	uint64_t now;
	struct list datagrams;
	struct heap heap;
	struct end ends[2];
	unsigned drop_data_packet; /* counted from 1 */
} world;

static struct end *const caller = &world.ends[0], *const callee = &world.ends[1];

static bool chance(unsigned percent)
{
	return (unsigned)rand_r(&world.seed) % 100 < percent;
}

static uint8_t byte_at(size_t offset)
{
	return (uint32_t)(offset * 2654435761U) >> 24;
}

/* The identifiers put both counters just below their wrapping point. */
static struct flow_options options_for(const struct end *end)
{
	struct flow_options options = { { 0xffffff00ffffff80 + (end == callee), PACKET, 256, { .foreign = { 0 } } },
					CAPACITY,
					world.retries,
					&world.heap };

	options.greeting.name.any.sa_family = AF_INET;
	return options;
}

static void enqueue(struct end *from, const struct iovec *packet)
{
	const struct weather *weather = &world.weather;
	struct list *place = &world.datagrams;
	struct datagram *datagram;

	from->link_free = larger(from->link_free, world.now);
	if (weather->spacing && from->link_free - world.now > weather->queue * weather->spacing)
		return;
	from->link_free += weather->spacing;
	datagram = malloc(sizeof(*datagram));
	if (!datagram)
		abort();
	datagram->to = from->peer;
	datagram->arrival = from->link_free + weather->delay;
	if (chance(weather->reordering))
		datagram->arrival += rand_r(&world.seed) % weather->jitter;
	assert_in_range(packet->iov_len, PACKET_HEADER_SIZE, PACKET);
	datagram->length = packet->iov_len;
	memcpy(datagram->bytes, packet->iov_base, packet->iov_len);
	while (place->previous != &world.datagrams &&
	       owner_of(place->previous, struct datagram, link)->arrival > datagram->arrival)
		place = place->previous;
	list_append(place, &datagram->link);
}

static void transmit(struct end *end)
{
	uint8_t scratch[FLOW_SCRATCH_SIZE];
	struct iovec packet;

	while (flow_output(&end->flow, &packet, 1, scratch, world.now)) {
		bool data = ((uint8_t *)packet.iov_base)[2] == PACKET_DATA;

		if (data && end->data_packets++ < TIMES_KEPT)
			end->data_times[end->data_packets - 1] = world.now;
		if (chance(world.weather.loss) || (data && end->data_packets == world.drop_data_packet))
			continue;
		enqueue(end, &packet);
		if (chance(world.weather.duplication))
			enqueue(end, &packet);
	}
}

static void check_bytes(struct end *end, const uint8_t *bytes, size_t length)
{
	for (size_t i = 0; i < length; i++)
		if (bytes[i] != byte_at(end->read++))
			fail_msg("byte %zu is wrong", end->read - 1);
}

static void write_some(struct end *end)
{
	uint8_t bytes[8 * BODY];
	bool more = true;

	while (more && end->written < end->to_write) {
		size_t length = smaller(end->to_write - end->written, sizeof(bytes));
		struct iovec parts[] = { { bytes, length / 3 }, { bytes + length / 3, length - length / 3 } };
		struct unsent unsent = { parts, 0, length };

		for (size_t i = 0; i < length; i++)
			bytes[i] = byte_at(end->written + i);
		more = flow_write(&end->flow, &unsent, 8, world.now);
		end->written += length - unsent.length;
	}
}

static void serve(struct end *end)
{
	const struct receiver *receiver = &end->flow.receiver;
	struct segment *segment;

	if (!end->started)
		return;
	assert_true(receiver->ready_cost + receiver->early_cost <= CAPACITY + packet_cost(BODY));
	while (!end->paused && (segment = flow_read(&end->flow))) {
		check_bytes(end, segment_body(segment), segment->length);
		segment_destroy(&world.heap, segment);
	}
	write_some(end);
	if (end->finishes && !end->finished && end->written == end->to_write) {
		flow_finish(&end->flow, world.now);
		end->finished = true;
	}
	transmit(end);
}

static void deliver(struct datagram *datagram)
{
	struct end *end = datagram->to;
	struct flow_options options = options_for(end);
	struct rxd_greeting greeting;
	struct packet packet;

	assert_true(packet_decode(&packet, datagram->bytes, datagram->length));
	if (!end->started) {
		assert_true(greeting_decode(&greeting, &packet));
		flow_answer(&end->flow, &options, &packet, &greeting, world.now);
		end->started = true;
	} else if (flow_input(&end->flow, &packet, !end->paused, world.now)) {
		check_bytes(end, packet.body, packet.length);
	}
	free(datagram);
	serve(end);
}

/* Goes to the next event. Returns false if there is none by `until`. */
static bool step(uint64_t until)
{
	struct datagram *first = owner_of(world.datagrams.next, struct datagram, link);
	uint64_t next = list_empty(&world.datagrams) ? NO_DEADLINE : first->arrival;
	struct end *due = NULL;

	for (struct end *end = caller; end <= callee; end++) {
		if (end->started && flow_deadline(&end->flow) < next) {
			next = flow_deadline(&end->flow);
			due = end;
		}
	}
	if (next > until)
		return false;
	world.now = larger(world.now, next);
	if (due) {
		flow_expire(&due->flow, world.now);
		serve(due);
	} else {
		deliver(owner_of(list_pop(&world.datagrams), struct datagram, link));
	}
	return true;
}

static void run_until(uint64_t until)
{
	serve(caller);
	serve(callee);
	while (step(until))
		continue;
}

static void clear_world(void)
{
	if (!caller->started)
		return;
	while (!list_empty(&world.datagrams))
		free(owner_of(list_pop(&world.datagrams), struct datagram, link));
	for (struct end *end = caller; end <= callee; end++)
		if (end->started)
			flow_destroy(&end->flow);
	heap_close(&world.heap);
	caller->started = false;
}

static void start(struct weather weather, unsigned seed, unsigned retries)
{
	struct flow_options options;

	clear_world();
	world = (struct world){ .weather = weather, .seed = seed, .retries = retries, .now = SECOND };
	list_init(&world.datagrams);
	heap_init(&world.heap);
	caller->peer = callee;
	callee->peer = caller;
	options = options_for(caller);
	flow_call(&caller->flow, &options, world.now);
	caller->started = true;
}

static void start_calm(uint64_t delay)
{
	start((struct weather){ .delay = delay }, 1, 20);
	run_until(TIME_LIMIT);
	assert_int_equal(callee->flow.state, FLOW_OPEN);
}

static int tear_down(void **state)
{
	(void)state;
	clear_world();
	return 0;
}

#define FLOW_TEST(name) TEST_WITH(name, NULL, tear_down)

FLOW_TEST(every_byte_arrives_once_in_any_weather)
{
	static const struct weather weathers[] = {
		{ .delay = 20 * MICROSECOND },
		{ .loss = 5, .delay = 20 * MICROSECOND },
		{ .loss = 30, .delay = MILLISECOND },
		{ .duplication = 50, .delay = MILLISECOND },
		{ .reordering = 50, .delay = MILLISECOND, .jitter = 5 * MILLISECOND },
		{ .loss = 10, .duplication = 10, .reordering = 10, .delay = 40 * MILLISECOND, .jitter = SECOND },
	};

	for (unsigned seed = 0; seed < 120; seed++) {
		start(weathers[seed % 6], seed, 50);
		caller->to_write = 300000 + seed;
		callee->to_write = seed % 5 * 50000;
		caller->finishes = true;
		run_until(TIME_LIMIT);
		assert_int_equal(callee->read, caller->to_write);
		assert_int_equal(caller->read, callee->to_write);
		assert_true(flow_drained(&callee->flow));
		assert_true(sender_idle(&caller->flow.sender));
		assert_int_equal(
			caller->flow.sender.in_flight + caller->flow.sender.due_bytes + caller->flow.sender.cost, 0);
		assert_int_equal(flow_deadline(&caller->flow), NO_DEADLINE);
	}
}

FLOW_TEST(only_the_lost_packet_is_repeated_and_without_a_timeout)
{
	uint64_t began;

	start_calm(10 * MICROSECOND);
	began = world.now;
	world.drop_data_packet = 5;
	caller->to_write = 30 * BODY;
	run_until(began + TIMEOUT_MINIMUM / 2);
	assert_int_equal(callee->read, 30 * BODY);
	run_until(TIME_LIMIT);
	assert_int_equal(caller->data_packets, 31);
}

FLOW_TEST(timeouts_double_from_a_millisecond_to_four_seconds)
{
	start_calm(10 * MICROSECOND);
	world.weather.loss = 100;
	caller->to_write = 1;
	run_until(TIME_LIMIT);
	assert_int_equal(caller->flow.error, -ETIMEDOUT);
	assert_int_equal(caller->data_packets, 21);
	for (unsigned i = 0; i < 20; i++)
		assert_int_equal(caller->data_times[i + 1] - caller->data_times[i],
				 smaller(MILLISECOND << i, 4 * SECOND));
}

FLOW_TEST(the_timeout_follows_a_long_round_trip)
{
	start_calm(3 * MILLISECOND);
	for (int i = 0; i < 50; i++) {
		caller->to_write++;
		run_until(TIME_LIMIT);
	}
	assert_int_equal(caller->data_packets, 50);
	assert_in_range(congestion_timeout(&caller->flow.sender.congestion, 0), 6 * MILLISECOND, 9 * MILLISECOND);
}

FLOW_TEST(a_paused_reader_stops_the_writer_and_is_not_taken_for_dead)
{
	start_calm(MILLISECOND);
	callee->paused = true;
	caller->to_write = 5 * CAPACITY;
	run_until(world.now + 600 * SECOND);
	assert_in_range(caller->written, CAPACITY / 4, CAPACITY);
	assert_int_equal(caller->flow.state, FLOW_OPEN);
	/* The news that there is room again is lost. */
	callee->paused = false;
	world.weather.loss = 100;
	serve(callee);
	world.weather.loss = 0;
	run_until(TIME_LIMIT);
	assert_int_equal(callee->read, 5 * CAPACITY);
}

FLOW_TEST(a_peer_that_owes_a_reply_is_found_dead)
{
	start_calm(MILLISECOND);
	caller->flow.expecting = true;
	run_until(world.now + 600 * SECOND);
	assert_int_equal(caller->flow.state, FLOW_OPEN);
	world.weather.loss = 100;
	run_until(TIME_LIMIT);
	assert_int_equal(caller->flow.error, -ETIMEDOUT);
}

FLOW_TEST(a_bottleneck_is_filled_but_not_flooded)
{
	enum { PACKETS = 10000 };
	const uint64_t spacing = 100 * MICROSECOND;

	start((struct weather){ .delay = MILLISECOND, .spacing = spacing, .queue = 20 }, 1, 20);
	caller->to_write = PACKETS * BODY;
	run_until(SECOND + PACKETS * spacing * 12 / 10);
	assert_int_equal(callee->read, caller->to_write);
	assert_in_range(caller->data_packets, PACKETS + 1, PACKETS * 103 / 100);
}

FLOW_TEST(an_acknowledgement_of_unsent_data_is_ignored)
{
	struct packet packet = { .type = PACKET_ACK, .room = CAPACITY };

	start_calm(MILLISECOND);
	world.drop_data_packet = 1;
	caller->to_write = 1;
	serve(caller);
	packet.ack = caller->flow.sender.next + 1;
	packet.stamp = callee->flow.stamp + 1;
	packet.echo = caller->flow.stamp;
	flow_input(&caller->flow, &packet, true, world.now);
	run_until(TIME_LIMIT);
	assert_int_equal(callee->read, 1);
}

int main(void)
{
	return unit_run("flow", NULL, NULL);
}
