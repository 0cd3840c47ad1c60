#include "tools/census.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "tools/command.h"
#include "tools/program.h"

static int add_process(struct census *self, pid_t pid, bool context)
{
	self->processes = resize(self->processes, self->process_count + 1, sizeof(*self->processes));
	struct process *process = &self->processes[self->process_count];
	int error = process_read(process, pid, false);

	process->context = context;
	if (error)
		process_free(process);
	else
		self->process_count++;
	return error;
}

static const struct process *find_process(const struct census *self, pid_t pid)
{
	for (size_t index = 0; index < self->process_count; index++)
		if (self->processes[index].pid == pid)
			return &self->processes[index];
	return NULL;
}

static const struct tcp_table *find_table(const struct census *self, ino_t namespace)
{
	for (size_t index = 0; index < self->table_count; index++)
		if (self->tables[index].namespace == namespace)
			return &self->tables[index];
	return NULL;
}

static const struct tcp_table *table_for(struct census *self, pid_t pid)
{
	const struct tcp_table *known = find_table(self, tcp_namespace_of(pid));
	struct tcp_table table;

	if (known)
		return known;
	if (tcp_table_read(&table, pid)) {
		free(table.connections);
		return NULL;
	}
	self->tables = resize(self->tables, self->table_count + 1, sizeof(table));
	self->tables[self->table_count] = table;
	return &self->tables[self->table_count++];
}

static bool is_used_by_another(const struct census *self, uint64_t inode)
{
	for (size_t index = 0; index < self->process_count; index++)
		if (process_row(&self->processes[index], inode))
			return true;
	return false;
}

static enum reason reason_without_row(const struct process *process)
{
	if (process->silent)
		return REASON_SECCOMP;
	if (process->facts.refused)
		return REASON_SETTINGS;
	return process->facts.obstacle ?: process->passes_libc_by ? REASON_INLINE : REASON_NOT_BUSY;
}

/* A row learns of the switch only when its stream is next busy. */
static unsigned present_reason(const struct process *process, const struct status_row *row)
{
	bool would_try = row->reason == REASON_NOT_BUSY || row->reason == REASON_IDLE;

	if (process->off)
		return would_try ? REASON_SWITCHED_OFF : row->reason;
	return row->reason == REASON_SWITCHED_OFF ? REASON_NOT_BUSY : row->reason;
}

static void add_stream(struct census *self, const struct process *process, const struct tcp_connection *connection,
		       const struct status_row *row)
{
	self->streams = resize(self->streams, self->count + 1, sizeof(*self->streams));
	struct found_stream *stream = &self->streams[self->count++];

	*stream = (struct found_stream){ *connection, process, { .reason = reason_without_row(process) } };
	if (row)
		memcpy(&stream->row, row, sizeof(*row));
	stream->row.reason = present_reason(process, &stream->row);
}

/* A child that saves a snapshot holds its parent's sockets, even those that the parent has since closed, and uses none.
 */
static bool is_only_inherited(const struct process *process, const struct process *parent,
			      const struct tcp_connection *connection)
{
	bool has_used_none =
		process->knows_kernel_bytes && !process->facts.totals.bytes[PATH_KERNEL] && !process->passes_libc_by;

	return parent && (process_holds(parent, connection->inode) ||
			  (has_used_none && connection->sent + connection->received > connection->queued));
}

/* The library scans a process once it has seen a busy stream, and it sees none in a Go program. */
static bool is_busy_unseen(const struct process *process, const struct tcp_table *table)
{
	for (size_t index = 0; !process->row_count && index < process->socket_count; index++) {
		const struct tcp_connection *connection = tcp_table_find(table, process->sockets[index].inode);

		if (connection &&
		    (uint64_t)connection->segments_sent + connection->segments_received >= DEFAULT_UPGRADE_AFTER) {
			enum obstacle obstacle = program_reach(process->pid).obstacle;

			return obstacle == OBSTACLE_GO || obstacle == OBSTACLE_INLINE;
		}
	}
	return false;
}

static void join(struct census *self, const struct process *process, const struct tcp_table *table)
{
	const struct process *parent = find_process(self, process->parent);
	uint64_t listed = 0;

	for (size_t index = 0; index < process->socket_count; index++) {
		uint64_t inode = process->sockets[index].inode;
		const struct tcp_connection *connection = tcp_table_find(table, inode);
		const struct status_row *row = process_row(process, inode);

		if (!connection || inode == listed)
			continue;
		/* Control channels and the providers' connections are TCP too, and lie in the library's range. */
		if (!row && process->sockets[index].hidden && process->has_service)
			continue;
		if (!row && (is_only_inherited(process, parent, connection) || is_used_by_another(self, inode)))
			continue;
		add_stream(self, process, connection, row);
		listed = inode;
	}
}

static size_t count_missed(const struct process *before, const struct process *now, const struct tcp_table *table)
{
	size_t count = 0;

	for (const struct held_socket *each = before->sockets; each < before->sockets + before->socket_count; each++)
		count += !tcp_table_find(table, each->inode) && !process_holds(now, each->inode);
	return count;
}

/* Reads the process anew if most of its streams closed between the look at its descriptors and that at the kernel. */
static bool renew_if_overtaken(struct process *process, const struct tcp_table *table, size_t found)
{
	struct process again;

	if (2 * found >= process->socket_count)
		return false;
	if (process_read(&again, process->pid, false) || count_missed(process, &again, table) <= found) {
		process_free(&again);
		return false;
	}
	process_free(process);
	*process = again;
	return true;
}

static void forget_table(struct census *self, ino_t namespace)
{
	const struct tcp_table *known = find_table(self, namespace);

	if (!known)
		return;
	free(known->connections);
	self->tables[known - self->tables] = self->tables[--self->table_count];
}

/* False if the process is to be tried again, with a later table. Finding `enough` streams rules that out. */
static bool settle(struct census *self, struct process *process, size_t enough, bool loud)
{
	const struct tcp_table *table = table_for(self, process->pid);
	size_t earlier = self->count;

	if (!table) {
		bool lives = tcp_namespace_of(process->pid);

		self->incomplete |= lives;
		if (lives && loud)
			complain("process %d %s", process->pid, process_explain(-ENETUNREACH));
		return true;
	}
	process->passes_libc_by = is_busy_unseen(process, table);
	join(self, process, table);
	size_t found = self->count - earlier;

	if (found >= enough || !renew_if_overtaken(process, table, found))
		return true;
	self->count = earlier;
	return false;
}

/*
 * The kernel takes milliseconds to list its connections, and some live no longer. Each round leaves fewer processes,
 * and so less time between the two looks. The limit is on CPU time, so that a loaded machine gets as many rounds.
 */
static void join_neighbours(struct census *self, struct process **pending, size_t count, bool loud)
{
	clock_t limit = clock() + CLOCKS_PER_SEC / 8;

	for (size_t enough = SIZE_MAX; count; enough = clock() < limit ? 1 : 0) {
		size_t left = 0;

		for (size_t index = 0; index < count; index++)
			if (!settle(self, pending[index], enough, loud))
				pending[left++] = pending[index];
		count = left;
		if (count)
			forget_table(self, pending[0]->namespace);
	}
}

static int compare_namespaces(const void *first, const void *second)
{
	ino_t a = (*(struct process *const *)first)->namespace, b = (*(struct process *const *)second)->namespace;

	return (a > b) - (a < b);
}

static void join_all(struct census *self, bool loud)
{
	struct process **sorted = resize(NULL, self->process_count, sizeof(struct process *));
	size_t count = 0;

	for (struct process *each = self->processes; each < self->processes + self->process_count; each++)
		if (!each->context && each->socket_count)
			sorted[count++] = each;
	qsort(sorted, count, sizeof(struct process *), compare_namespaces);
	for (size_t start = 0, end = 0; start < count; start = end) {
		while (end < count && sorted[end]->namespace == sorted[start]->namespace)
			end++;
		join_neighbours(self, &sorted[start], end - start, loud);
	}
	free(sorted);
	qsort(self->streams, self->count, sizeof(*self->streams), census_compare_streams);
}

static void add_all(struct census *self, bool loud)
{
	struct pid_list all = pid_list_of_all();

	/* /proc may be mounted so that it hides the processes of others. */
	self->denied = getpid() != 1 && !pid_list_has(&all, 1);
	for (size_t index = 0; index < all.count; index++) {
		int error = add_process(self, all.pids[index], false);

		self->denied += error == -EACCES && process_needs_privilege(all.pids[index]);
		if (loud && error == -EPROTO)
			complain("process %d %s", all.pids[index], process_explain(error));
	}
	free(all.pids);
}

static void add_named(struct census *self, const struct pid_list *named, bool loud)
{
	for (size_t index = 0; index < named->count; index++) {
		int error = add_process(self, named->pids[index], false);

		if (error && loud)
			complain("process %d %s", named->pids[index], process_explain(error));
		self->incomplete |= error != 0;
	}
	for (size_t index = 0, count = self->process_count; index < count; index++)
		if (!find_process(self, self->processes[index].parent))
			add_process(self, self->processes[index].parent, true);
}

static int compare_processes(const void *first, const void *second)
{
	return ((const struct process *)first)->pid - ((const struct process *)second)->pid;
}

struct census census_take(const struct pid_list *named, bool loud)
{
	struct census self = { .time = clock_now(),
			       .processes = resize(NULL, 0, sizeof(*self.processes)),
			       .streams = resize(NULL, 0, sizeof(*self.streams)) };

	/* The kernel's table comes after every process's descriptors, or it would lack their newest sockets. */
	if (named->count)
		add_named(&self, named, loud);
	else
		add_all(&self, loud);
	qsort(self.processes, self.process_count, sizeof(*self.processes), compare_processes);
	join_all(&self, loud);
	return self;
}

void census_free(struct census *self)
{
	for (size_t index = 0; index < self->table_count; index++)
		free(self->tables[index].connections);
	for (size_t index = 0; index < self->process_count; index++)
		process_free(&self->processes[index]);
	free(self->tables);
	free(self->processes);
	free(self->streams);
	*self = (struct census){ 0 };
}

int census_compare_streams(const void *first, const void *second)
{
	const struct found_stream *a = first, *b = second;

	return compare_processes(a->process, b->process) ?: compare_inodes(a, b);
}

const struct tcp_connection *census_other_end(const struct census *self, const struct found_stream *stream)
{
	const struct tcp_table *table = find_table(self, stream->process->namespace);
	struct tuple wanted = tuple_reversed(&stream->kernel.tuple);

	for (size_t index = 0; table && index < table->count; index++)
		if (memcmp(&table->connections[index].tuple, &wanted, sizeof(wanted)) == 0)
			return &table->connections[index];
	return NULL;
}
