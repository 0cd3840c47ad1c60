/* Judges a finished script by what TCP promises however its threads were scheduled. */
#include <stdarg.h>

#include "tests/random/threaded/board.h"

/* What one reader got of one lane: a run of bytes for each read that held any. */
struct runs {
	unsigned count, next;
	uint32_t starts[MAX_READS + 1];
	uint8_t bytes[LOG_SIZE];
};

/* One direction of one stream. */
struct subject {
	const struct board *board;
	const struct flow_plan *plan;
	const struct flow *flow, *reverse;
	unsigned stream, from;
};

static struct runs sorted[LANES][LOGS];

static struct subject subject_of(const struct board *board, unsigned index)
{
	unsigned stream = index / 2, from = index % 2;
	const struct flow *flows = board->now.flows[stream];

	return (struct subject){ board, &board->plan.streams[stream].from[from], &flows[from], &flows[!from], stream,
				 from };
}

__attribute__((format(printf, 2, 3))) static const char *blame(const struct subject *subject, const char *format, ...)
{
	static char text[200];
	int used = snprintf(text, sizeof(text), "stream %u from %c: ", subject->stream, 'A' + subject->from);
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text + used, sizeof(text) - used, format, arguments);
	va_end(arguments);
	return text;
}

static void sort_log(const struct log *log, unsigned reads, unsigned index)
{
	uint32_t sizes[LANES] = { 0 }, at = 0;

	for (unsigned lane = 0; lane < LANES; lane++)
		sorted[lane][index].count = sorted[lane][index].next = 0;
	for (unsigned read = 0; read < reads; read++) {
		while (at < log->ends[read]) {
			unsigned lane = log->bytes[at] >> LANE_SHIFT, start = at;

			while (at < log->ends[read] && log->bytes[at] >> LANE_SHIFT == lane)
				at++;
			memcpy(sorted[lane][index].bytes + sizes[lane], log->bytes + start, at - start);
			sizes[lane] += at - start;
		}
		for (unsigned lane = 0; lane < LANES; lane++) {
			struct runs *runs = &sorted[lane][index];

			if (sizes[lane] > runs->starts[runs->count])
				runs->starts[++runs->count] = sizes[lane];
		}
	}
}

/*
 * Whether the runs, each reader's in its own order, can be laid end to end to give `total` expected bytes. A short run
 * may fit by chance, so a choice can be taken back. `reached` is how far the best attempt came.
 */
/* NOLINTNEXTLINE(misc-no-recursion): as deep as there were reads */
static bool tile(struct runs readers[LOGS], const uint8_t *expected, uint32_t at, uint32_t total, uint32_t *reached)
{
	*reached = most(*reached, at);
	for (struct runs *runs = readers; runs < readers + LOGS; runs++) {
		if (runs->next == runs->count)
			continue;
		uint32_t start = runs->starts[runs->next], length = runs->starts[runs->next + 1] - start;

		if (memcmp(runs->bytes + start, expected + at, length) != 0)
			continue;
		runs->next++;
		if (tile(readers, expected, at + length, total, reached))
			return true;
		runs->next--;
	}
	return at == total;
}

static uint32_t received_of(unsigned lane)
{
	uint32_t total = 0;

	for (const struct runs *runs = sorted[lane]; runs < sorted[lane] + LOGS; runs++)
		total += runs->starts[runs->count];
	return total;
}

static const char *judge_bytes(const struct subject *subject)
{
	for (unsigned i = 0; i < LOGS; i++)
		sort_log(&subject->board->logs[subject->stream][subject->from][i], subject->flow->reads[i], i);
	for (unsigned lane = 0; lane < LANES; lane++) {
		uint32_t total = received_of(lane), offered = subject->flow->offered[lane], reached = 0;

		if (total > offered)
			return blame(subject, "%u bytes of lane %u were read, but only %u written", total, lane,
				     offered);
		if (!tile(sorted[lane], subject->board->lanes[lane] + subject->plan->start, 0, total, &reached))
			return blame(subject, "lane %u has wrong bytes in the read at %u of %u", lane, reached, total);
	}
	return NULL;
}

static bool is_complete(const struct subject *subject)
{
	for (unsigned lane = 0; lane < LANES; lane++)
		if (received_of(lane) < subject->flow->sent[lane])
			return false;
	return true;
}

static bool is_toward_abrupt_leaver(const struct subject *subject)
{
	return is_abrupt(&subject->board->plan) && subject->from != subject->board->plan.leaver;
}

/* Bytes that reach a closed socket, or lie unread in it, reset the connection. */
static bool may_reset(const struct subject *subject, bool kill_may_reset)
{
	const struct plan *plan = &subject->board->plan;

	if (plan->ending == END_KILL && kill_may_reset)
		return true;
	return is_abrupt(plan) && plan->streams[subject->stream].from[!plan->leaver].writers;
}

static bool is_reset(int error)
{
	return error == ECONNRESET || error == EPIPE;
}

/* Only the survivor can meet a reset. It is reported once, and that may be to a writer. */
static const char *judge_ending(const struct subject *subject, bool resets)
{
	const struct flow *flow = subject->flow;
	bool inward = is_toward_abrupt_leaver(subject);
	bool writer_took_reset = flow->read_error == ENOTCONN && is_reset(subject->reverse->write_error);

	if (flow->write_error && !(resets && inward && is_reset(flow->write_error)))
		return blame(subject, "a write failed: %s", strerror(flow->write_error));
	if (flow->read_error && !(resets && !inward && (is_reset(flow->read_error) || writer_took_reset)))
		return blame(subject, "a read failed: %s", strerror(flow->read_error));
	if (inward)
		return flow->clean_ends ? blame(subject, "a read gave 0 though the writer had not closed") : NULL;
	if (!is_complete(subject) && !flow->read_error && !subject->reverse->write_error)
		return blame(subject, "bytes are missing before a clean end");
	return NULL;
}

const char *verdict_on(const struct board *board, bool kill_may_reset)
{
	const char *fault = NULL;

	for (unsigned i = 0; i < 2 * board->plan.stream_count && !fault; i++) {
		struct subject subject = subject_of(board, i);

		fault = judge_bytes(&subject) ?: judge_ending(&subject, may_reset(&subject, kill_may_reset));
	}
	return fault;
}

/* How much a handler or a child gets to write is a matter of timing, as is how far an abrupt leaver comes. */
static uint32_t planned_bytes_received(const struct flow *flow)
{
	return flow->received - flow->sent[LANE_OF_HANDLER] - flow->sent[LANE_OF_CHILD];
}

const char *verdict_beside(const struct board *subject, const struct board *reference, bool kill_may_reset)
{
	for (unsigned i = 0; i < 2 * subject->plan.stream_count; i++) {
		struct subject ours = subject_of(subject, i), theirs = subject_of(reference, i);

		if (may_reset(&ours, kill_may_reset))
			continue;
		if (ours.flow->clean_ends != theirs.flow->clean_ends)
			return blame(&ours, "%u readers saw a clean end, and %u on TCP", ours.flow->clean_ends,
				     theirs.flow->clean_ends);
		if (!is_abrupt(&subject->plan) &&
		    planned_bytes_received(ours.flow) != planned_bytes_received(theirs.flow))
			return blame(&ours, "%u bytes came, and %u on TCP", planned_bytes_received(ours.flow),
				     planned_bytes_received(theirs.flow));
	}
	return NULL;
}

void verdict_print_flows(const struct board *board, FILE *out)
{
	fprintf(out, "  %u ends were ready, and %u acts done\n", board->now.ready, board->now.acts_done);
	for (unsigned i = 0; i < 2 * board->plan.stream_count; i++) {
		struct subject subject = subject_of(board, i);
		const struct flow *flow = subject.flow;
		uint32_t sent = 0;

		for (unsigned lane = 0; lane < LANES; lane++)
			sent += flow->sent[lane];
		fprintf(out, "  %s\n",
			blame(&subject,
			      "%u written, %u writers done, errno %d; %u read, %u readers done, %u cleanly, errno %d",
			      sent, flow->writers_done, flow->write_error, flow->received, flow->readers_done,
			      flow->clean_ends, flow->read_error));
	}
}
