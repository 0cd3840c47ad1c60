/* The kinds of step, and random scripts of them. */
#include "tests/random/differential/actor.h"

#define LIST(ways) ways, ARRAY_LENGTH(ways)
#define WAYS(...) LIST(((const char *const[]){ __VA_ARGS__ }))
#define ONE_WAY WAYS("")

enum { UPGRADE, READ, WRITE };

const struct kind kinds[] = {
	[UPGRADE] = { "upgrade", step_upgrade, 90, PAIRED, 0, ONE_WAY },
	[READ] = { "read", step_read, 190, MOVABLE, MAX_UNREAD, LIST(read_ways) },
	[WRITE] = { "write", step_write, 230, MOVABLE, MAX_UNREAD, LIST(write_ways) },
	{ "hand-back", step_hand_back, 25, 0, 0, ONE_WAY },
	{ "peek", step_peek, 20, MOVABLE, MAX_UNREAD, WAYS("peek", "waitall", "peek+waitall") },
	{ "empty", step_empty, 10, MOVABLE, 0, WAYS("read", "recv", "write", "send", "readv", "writev") },
	{ "queued", step_queued, 20, MOVABLE, 0, ONE_WAY },
	{ "low-water", step_low_water, 5, 0, 20000, ONE_WAY },
	{ "interrupt", step_interrupt, 4, 0, 0, WAYS("read", "poll", "select") },
	{ "transfer", step_transfer, 30, PAIRED, 600000, LIST(wait_ways) },
	{ "exchange", step_exchange, 15, PAIRED, 12, LIST(wait_ways) },
	{ "fill", step_fill, 1, PAIRED, 0, LIST(wait_ways) },
	{ "urgent", step_urgent, 2, PAIRED, 0, ONE_WAY },
	{ "wake", step_wake, 5, PAIRED, 0, LIST(wait_ways) },
	{ "poll", step_poll, 40, MOVABLE, 0, WAYS("poll", "ppoll", "__poll_chk") },
	{ "select", step_select, 20, MOVABLE, 0, WAYS("select", "pselect") },
	{ "watch", step_watch, 70, MOVABLE, 0, WAYS("set", "set", "set", "set", "add", "modify", "delete") },
	{ "epoll", step_epoll, 90, MOVABLE, 0, WAYS("epoll_wait", "epoll_pwait", "epoll_pwait2") },
	{ "bell", step_bell, 8, 0, 0, WAYS("ring", "clear") },
	{ "nest", step_nest, 2, 0, 0, WAYS("poll", "epoll") },
	{ "shutdown", step_shutdown, 14, MOVABLE, 0, WAYS("read", "write", "both", "write") },
	{ "close", step_close, 16, PAIRED, 0, WAYS("close", "close_range", "syscall") },
	{ "duplicate", step_duplicate, 25, PAIRED, 0, WAYS("dup2", "dup3", "dup", "F_DUPFD") },
	{ "option", step_option, 14, 0, 0, WAYS("SO_ERROR", "SO_LINGER", "SO_KEEPALIVE", "SO_SNDBUF", "SIOCATMARK") },
	{ "nonblocking", step_nonblocking, 14, MOVABLE, 0, WAYS("fcntl", "FIONBIO") },
	{ "escape", step_escape, 5, 0, 0, WAYS("SCM_RIGHTS", "fdopen", "O_ASYNC", "inherit", "setuid") },
	{ "bystander", step_bystander, 4, 0, 0, WAYS("fork", "fork+close", "vfork+close", "posix_spawn") },
	{ "exit", step_exit, 20, PAIRED | MORTAL, 0, WAYS("exit", "_exit") },
	{ "daemon", step_daemon, 15, MORTAL, 0, WAYS("exit", "_exit") },
	{ "exec", step_exec, 10, MORTAL, 0, WAYS("preloaded", "plain") },
};

static struct step random_step(uint64_t *state, unsigned kind, unsigned connections)
{
	unsigned place = kinds[kind].traits & MOVABLE ? random_below(state, 300) : 300;
	struct step step = { .kind = kind, .place = place < 1 ? IN_CHILD : place < 8 ? IN_THREAD : HERE };

	step.end = random_below(state, 2);
	step.slot = random_below(state, random_below(state, 5) ? connections : SLOTS);
	step.way = random_below(state, kinds[kind].way_count);
	step.eager = random_below(state, 3) == 0;
	step.size = kinds[kind].largest ? random_size(state, kinds[kind].largest) : 0;
	step.dice = random_next(state);
	return step;
}

/* Each script leaves some kinds out and favours others, which reaches corners that an even mix does not. */
static void choose_weights(uint64_t *state, unsigned weights[], bool mortal)
{
	static const unsigned factors[] = { 0, 1, 1, 1, 1, 3 };

	for (unsigned kind = 0; kind < ARRAY_LENGTH(kinds); kind++) {
		unsigned factor = kind <= WRITE ? 1 : factors[random_below(state, ARRAY_LENGTH(factors))];

		weights[kind] = kinds[kind].traits & MORTAL && !mortal ? 0 : kinds[kind].weight * factor;
	}
}

void script_generate(struct script *script, uint64_t seed, unsigned mortal_percent)
{
	uint64_t state = seed;
	unsigned weights[ARRAY_LENGTH(kinds)];

	script->seed = seed;
	script->connections = random_below(&state, 3) ? 1 : CONNECTIONS;
	script->family = random_below(&state, FAMILY_COUNT);
	script->mortal = random_below(&state, 100) < mortal_percent;
	script->count = 10 + random_below(&state, 60);
	choose_weights(&state, weights, script->mortal);
	for (unsigned i = 0; i < script->count; i++) {
		bool opening = i < script->connections && random_below(&state, 4);
		unsigned kind =
			opening ? UPGRADE : random_weighted(&state, weights, sizeof(*weights), ARRAY_LENGTH(kinds));

		script->steps[i] = random_step(&state, kind, script->connections);
		if (opening)
			script->steps[i].slot = i;
	}
	/* Last, every byte that is still on its way must arrive. */
	for (unsigned i = 0; i < 2 * SLOTS; i++)
		script->steps[script->count++] =
			(struct step){ .kind = READ, .end = i / SLOTS, .slot = i % SLOTS, .size = MAX_UNREAD };
}

void step_print(const struct step *step, FILE *out)
{
	static const char *const places[] = { "", " in a thread", " in a child" };
	const struct kind *kind = &kinds[step->kind];

	fprintf(out, "%c%u %s %s", 'A' + step->end, step->slot, kind->name, kind->ways[step->way]);
	if (step->size)
		fprintf(out, " %" PRIu32, step->size);
	fprintf(out, "%s%s", step->eager ? " eager" : "", places[step->place]);
}
