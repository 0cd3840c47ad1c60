#include "tools/survey/rows.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "rstream/policy/governor.h"
#include "tools/command.h"

/* With fewer, the kernel's share of them says nothing. */
enum { FEWEST_TICKS = 10 };

struct found_service {
	struct tree_key key;
	struct in6_addr address;
	uint16_t port;
	ino_t namespace;
	struct process_set listeners;
	bool has_row;
	size_t brief_clients[OBSTACLE_COUNT]; /* of the connections that have ended, by their client's obstacle */
};

/* The end that connected. Short connections use the same ports again, and one with a holder stands for them all. */
struct caller {
	struct tree_key key;
	const struct watched_socket *socket;
	bool answered; /* the other end is on this host */
};

struct weighed_life {
	uint32_t life;
	double calls;
};

struct row_draft {
	struct tree_key key;
	struct survey_row row;
	struct found_service *service;
	struct weighed_life *lives;
	size_t life_count;
	unsigned busy[SIDES], addresses; /* processes, and peers' addresses, with traffic */
	uint64_t most_calls; /* of one connection */
};

struct sorter {
	const struct watch_result *watch;
	struct tree addresses, services, callers, drafts, marks;
};

enum mark_kind { MARK_MEMBER, MARK_BUSY = SIDES, MARK_ADDRESS = 2 * SIDES };

/* FNV-1a. A collision would only join two rows. */
static uint64_t hash(const struct in6_addr *address, uint64_t seed)
{
	uint64_t sum = UINT64_C(14695981039346656037) ^ seed;

	for (size_t index = 0; index < sizeof(*address); index++)
		sum = (sum ^ address->s6_addr[index]) * UINT64_C(1099511628211);
	return sum;
}

/* True the first time. */
static bool mark(struct tree *marks, uint64_t first, uint64_t second)
{
	size_t before = marks->count;

	tree_get(marks, (struct tree_key){ first, second }, sizeof(struct tree_key));
	return marks->count > before;
}

static bool is_wildcard(const struct in6_addr *address)
{
	return IN6_IS_ADDR_UNSPECIFIED(address) || (IN6_IS_ADDR_V4MAPPED(address) && !address->s6_addr32[3]);
}

static void add_process(struct process_set *set, struct watched_process *process)
{
	set->processes = resize(set->processes, set->count + 1, sizeof(struct watched_process *));
	set->processes[set->count++] = process;
}

static struct tree_key service_key(ino_t namespace, const struct in6_addr *address, uint16_t port)
{
	return (struct tree_key){ hash(is_wildcard(address) ? &in6addr_any : address, port), namespace };
}

static struct found_service *get_service(struct sorter *self, ino_t namespace, const struct in6_addr *address,
					 uint16_t port)
{
	struct found_service *service =
		tree_get(&self->services, service_key(namespace, address, port), sizeof(*service));

	service->namespace = namespace;
	service->address = *address;
	service->port = port;
	return service;
}

static void note_local_end(struct sorter *self, const struct watched_socket *socket)
{
	const struct tuple *tuple = &socket->last.tuple;

	mark(&self->addresses, hash(&tuple->local, 0), 0);
	mark(&self->addresses, hash(&tuple->local, 0), socket->namespace);
	if (!socket->last.listening)
		return;
	struct found_service *service = get_service(self, socket->namespace, &tuple->local, tuple->local_port);

	/* systemd keeps a copy of the listeners that it passes on. */
	for (size_t index = 0; index < socket->holder_count; index++)
		if (socket->holder_count == 1 || strcmp(socket->holders[index]->program, "systemd") != 0)
			add_process(&service->listeners, socket->holders[index]);
}

static enum peer_place place_of(const struct sorter *self, const struct watched_socket *socket)
{
	uint64_t peer = hash(&socket->last.tuple.peer, 0);

	if (tuple_is_local(&socket->last.tuple) ||
	    tree_find(&self->addresses, (struct tree_key){ peer, socket->namespace }))
		return PLACE_NAMESPACE;
	return tree_find(&self->addresses, (struct tree_key){ peer, 0 }) ? PLACE_CONTAINER : PLACE_HOST;
}

/* A `loose` key leaves out the destination, which NAT may change on the way to a container. */
static struct tree_key caller_key(const struct tuple *tuple, ino_t namespace, bool loose)
{
	uint64_t source = hash(&tuple->local, tuple->local_port);

	return (struct tree_key){ loose ? source : hash(&tuple->peer, source + tuple->peer_port),
				  tuple_is_loopback(tuple) ? namespace : 0 };
}

static struct found_service *listener_of(const struct sorter *self, const struct watched_socket *socket)
{
	const struct tuple *tuple = &socket->last.tuple;

	return tree_find(&self->services, service_key(socket->namespace, &tuple->local, tuple->local_port))
		       ?: tree_find(&self->services, service_key(socket->namespace, &in6addr_any, tuple->local_port));
}

static void note_caller(struct sorter *self, const struct watched_socket *socket)
{
	for (int loose = 0; loose < 2 && !listener_of(self, socket); loose++) {
		struct caller *caller = tree_get(
			&self->callers, caller_key(&socket->last.tuple, socket->namespace, loose), sizeof(*caller));

		if (!caller->socket || socket->holder_count)
			caller->socket = socket;
	}
}

static struct caller *caller_of(const struct sorter *self, const struct watched_socket *accepted)
{
	struct tuple theirs = tuple_reversed(&accepted->last.tuple);
	struct caller *exact = tree_find(&self->callers, caller_key(&theirs, accepted->namespace, false));

	if (exact || place_of(self, accepted) != PLACE_CONTAINER)
		return exact;
	return tree_find(&self->callers, caller_key(&theirs, accepted->namespace, true));
}

/* Of two ends on this host whose listener has closed, the one with the lower port serves. */
static void note_lost_listener(struct sorter *self, const struct watched_socket *socket)
{
	const struct tuple *tuple = &socket->last.tuple;
	struct tuple theirs = tuple_reversed(tuple);

	if (tuple->local_port < tuple->peer_port && !listener_of(self, socket) &&
	    tree_find(&self->callers, caller_key(&theirs, socket->namespace, false)))
		get_service(self, socket->namespace, &tuple->local, tuple->local_port);
}

static uint64_t growth(uint64_t now, uint64_t before)
{
	return now - least(before, now);
}

static struct traffic count_traffic(const struct tcp_connection *from, const struct tcp_connection *to)
{
	struct segment_count sent = { growth(to->segments_sent, from->segments_sent), growth(to->sent, from->sent) };
	struct segment_count received = { (uint32_t)(to->segments_received - from->segments_received),
					  growth(to->received, from->received) };

	return (struct traffic){ survey_calls(sent, received, to->segment_size), sent.bytes + received.bytes };
}

static bool is_open(const struct sorter *self, const struct watched_socket *socket)
{
	return socket->last_round == self->watch->rounds && !socket->ending_heard;
}

static enum obstacle obstacle_of(const struct watched_socket *socket)
{
	for (size_t index = 0; index < socket->holder_count; index++)
		if (socket->holders[index]->reach.obstacle)
			return socket->holders[index]->reach.obstacle;
	return OBSTACLE_NONE;
}

static void note_answer(struct sorter *self, const struct watched_socket *socket)
{
	struct found_service *service = listener_of(self, socket);
	struct caller *caller = service ? caller_of(self, socket) : NULL;

	if (!caller)
		return;
	caller->answered = true;
	if (caller->socket->holder_count && !is_open(self, socket))
		service->brief_clients[obstacle_of(caller->socket)]++;
}

/* A short connection whose client no round has met is taken to be like those that were met. */
static enum obstacle usual_obstacle(const struct found_service *service)
{
	enum obstacle usual = OBSTACLE_NONE;

	for (int each = 0; each < OBSTACLE_COUNT; each++)
		if (service->brief_clients[each] > service->brief_clients[usual])
			usual = each;
	return usual;
}

static struct row_draft *get_draft(struct sorter *self, struct found_service *service, enum peer_place place,
				   enum obstacle client)
{
	struct tree_key key = { (uintptr_t)service, place * OBSTACLE_COUNT + client };
	struct row_draft *draft = tree_get(&self->drafts, key, sizeof(*draft));

	draft->service = service;
	draft->row.seen.place = place;
	service->has_row = true;
	return draft;
}

static void add_member(struct sorter *self, struct row_draft *draft, enum service_side side,
		       struct watched_process *process, bool busy)
{
	if (mark(&self->marks, (uintptr_t)draft + MARK_MEMBER + side, process->pid))
		add_process(&draft->row.sides[side], process);
	if (busy)
		draft->busy[side] += mark(&self->marks, (uintptr_t)draft + MARK_BUSY + side, process->pid);
}

static void add_holders(struct sorter *self, struct row_draft *draft, enum service_side side,
			const struct watched_socket *socket)
{
	bool busy = is_open(self, socket) && count_traffic(&socket->first, &socket->last).calls;

	for (size_t index = 0; index < socket->holder_count; index++)
		add_member(self, draft, side, socket->holders[index], busy);
}

static void add_traffic(struct sorter *self, struct row_draft *draft, const struct watched_socket *socket)
{
	const struct watch_result *watch = self->watch;
	struct observation *seen = &draft->row.seen;
	struct traffic now = count_traffic(&socket->first, &socket->last);
	struct traffic ever = count_traffic(&(struct tcp_connection){ 0 }, &socket->last);
	bool is_old = socket->first.cookie, open = is_open(self, socket);
	double seconds = socket->ending_heard && !is_old ? watch->heard_seconds : watch->seconds;
	uint32_t life = is_old && open ? LASTING_LIFE : least(survey_heat(ever.calls, ever.bytes), LASTING_LIFE - 1);

	draft->row.has_peers = true;
	draft->row.opened += !is_old / seconds;
	seen->open += open;
	seen->calls += now.calls / seconds;
	seen->bytes += now.bytes / seconds;
	if (!now.calls)
		return;
	draft->addresses += mark(&self->marks, (uintptr_t)draft + MARK_ADDRESS, hash(&socket->last.tuple.peer, 0));
	draft->lives = resize(draft->lives, draft->life_count + 1, sizeof(*draft->lives));
	draft->lives[draft->life_count++] = (struct weighed_life){ life, survey_heat(now.calls, now.bytes) / seconds };
	if (now.calls > draft->most_calls) {
		draft->most_calls = now.calls;
		seen->round_trip = socket->last.shortest_round_trip * MICROSECOND;
	}
}

static bool is_answered(const struct sorter *self, const struct watched_socket *socket, bool loose)
{
	const struct caller *caller =
		tree_find(&self->callers, caller_key(&socket->last.tuple, socket->namespace, loose));

	return caller && caller->answered;
}

/* A connection with both ends on this host is counted at the end that accepted it. */
static void add_connection(struct sorter *self, const struct watched_socket *socket)
{
	struct found_service *service = listener_of(self, socket);
	enum peer_place place = place_of(self, socket);
	struct row_draft *draft;

	if (service) {
		const struct caller *caller = caller_of(self, socket);
		bool is_known =
			(caller && caller->socket->holder_count) || is_open(self, socket) || place == PLACE_HOST;
		enum obstacle client = caller ? obstacle_of(caller->socket) : OBSTACLE_NONE;

		draft = get_draft(self, service, place, is_known ? client : usual_obstacle(service));
		if (caller)
			add_holders(self, draft, SIDE_CLIENT, caller->socket);
	} else if (place == PLACE_HOST && !is_answered(self, socket, false) && !is_answered(self, socket, true)) {
		struct found_service *remote =
			get_service(self, socket->namespace, &socket->last.tuple.peer, socket->last.tuple.peer_port);

		draft = get_draft(self, remote, place,
				  socket->holder_count ? obstacle_of(socket) : usual_obstacle(remote));
	} else {
		return;
	}
	add_holders(self, draft, service ? SIDE_SERVER : SIDE_CLIENT, socket);
	add_traffic(self, draft, socket);
}

static void note_remote_client(struct sorter *self, const struct watched_socket *socket)
{
	const struct tuple *tuple = &socket->last.tuple;

	if (socket->holder_count && !is_open(self, socket) && !listener_of(self, socket) &&
	    place_of(self, socket) == PLACE_HOST)
		get_service(self, socket->namespace, &tuple->peer, tuple->peer_port)
			->brief_clients[obstacle_of(socket)]++;
}

static int compare_lives(const void *first, const void *second)
{
	const struct weighed_life *a = first, *b = second;

	return (a->life > b->life) - (a->life < b->life);
}

static uint32_t median_life(struct row_draft *draft)
{
	double rest = 0;
	size_t index = 0;

	if (!draft->life_count)
		return 0;
	qsort(draft->lives, draft->life_count, sizeof(*draft->lives), compare_lives);
	for (size_t each = 0; each < draft->life_count; each++)
		rest += draft->lives[each].calls / 2;
	for (; index + 1 < draft->life_count && rest > draft->lives[index].calls; index++)
		rest -= draft->lives[index].calls;
	return draft->lives[index].life;
}

static void add_cpu(struct observation *seen, const struct process_set *set, double seconds)
{
	uint64_t user = 0, kernel = 0;

	for (size_t index = 0; index < set->count; index++) {
		user += growth(set->processes[index]->last.user, set->processes[index]->first.user);
		kernel += growth(set->processes[index]->last.kernel, set->processes[index]->first.kernel);
	}
	if (user + kernel < FEWEST_TICKS)
		return;
	seen->cpu = (user + kernel) / seconds / sysconf(_SC_CLK_TCK);
	seen->kernel_cpu = kernel / seconds / sysconf(_SC_CLK_TCK);
}

static void examine_side(const struct sorter *self, struct survey_row *row, const struct process_set *set)
{
	size_t passing = 0;

	for (size_t index = 0; index < set->count; index++) {
		struct watched_process *process = set->processes[index];

		watch_examine(process);
		passing += process->first_round > 1 && process->last_round < self->watch->rounds;
		row->seen.preloaded &= process->reach.preloaded || !process->reach.known;
		if (process->reach.obstacle && !row->culprit) {
			row->culprit = process;
			row->seen.obstacle = process->reach.obstacle;
		}
	}
	row->seen.forks |= 2 * passing > set->count;
}

static bool has_library(const struct process_set *set)
{
	for (size_t index = 0; index < set->count; index++)
		if (set->processes[index]->reach.preloaded)
			return true;
	return false;
}

/* False for a row that is not worth showing. */
static bool finish(struct sorter *self, struct row_draft *draft)
{
	const struct found_service *service = draft->service;
	struct survey_row *row = &draft->row;
	struct process_set *servers = &row->sides[SIDE_SERVER], *clients = &row->sides[SIDE_CLIENT];

	for (size_t index = 0; index < service->listeners.count; index++)
		add_member(self, draft, SIDE_SERVER, service->listeners.processes[index], false);
	if (!servers->count && !(clients->count && draft->life_count))
		return false;
	if (is_wildcard(&service->address))
		snprintf(row->service, sizeof(row->service), "*:%u", service->port);
	else
		endpoint_name(&service->address, service->port, row->service);
	row->namespace = service->namespace;
	row->seen.life = median_life(draft);
	row->seen.pairs = most(most(draft->busy[SIDE_SERVER], draft->busy[SIDE_CLIENT]), draft->addresses);
	row->seen.cores = sysconf(_SC_NPROCESSORS_ONLN);
	row->seen.preloaded = true;
	examine_side(self, row, servers);
	examine_side(self, row, clients);
	row->seen.preloaded &= has_library(servers) || has_library(clients);
	add_cpu(&row->seen, servers->count ? servers : clients, self->watch->seconds);
	row->judgement = survey_judge(&row->seen);
	return true;
}

static int compare_rows(const void *first, const void *second)
{
	const struct survey_row *a = first, *b = second;

	return (a->seen.calls < b->seen.calls) - (a->seen.calls > b->seen.calls) ?: strverscmp(a->service, b->service);
}

struct survey_row *rows_make(const struct watch_result *watch, size_t *count)
{
	static void (*const passes[])(struct sorter *, const struct watched_socket *) = {
		note_caller, note_lost_listener, note_answer, note_remote_client, add_connection,
	};
	static struct sorter self;

	self.watch = watch;
	for (size_t index = 0; index < watch->sockets.count; index++)
		note_local_end(&self, watch->sockets.records[index]);
	for (size_t pass = 0; pass < ARRAY_LENGTH(passes); pass++) {
		for (size_t index = 0; index < watch->sockets.count; index++) {
			const struct watched_socket *socket = watch->sockets.records[index];

			if (!socket->last.listening)
				passes[pass](&self, socket);
		}
	}
	for (size_t index = 0; index < self.services.count; index++)
		if (!((struct found_service *)self.services.records[index])->has_row)
			get_draft(&self, self.services.records[index], PLACE_NAMESPACE, OBSTACLE_NONE);
	struct survey_row *rows = resize(NULL, self.drafts.count, sizeof(*rows));

	*count = 0;
	for (size_t index = 0; index < self.drafts.count; index++)
		if (finish(&self, self.drafts.records[index]))
			rows[(*count)++] = ((struct row_draft *)self.drafts.records[index])->row;
	qsort(rows, *count, sizeof(*rows), compare_rows);
	return rows;
}
