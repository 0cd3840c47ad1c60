/*
 * Each round lists the sockets of each network namespace, and then the descriptors of its processes. Most short
 * connections fall between two rounds: the kernel's report of their end gives their traffic, and the few that a round
 * meets give their programs.
 */
#include "tools/survey/watch.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <linux/netlink.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "rstream/base/clock.h"
#include "tools/command.h"

/* Each report costs the kernel a little work, and us a record. */
enum { MOST_ENDINGS = 100000, ENDINGS_AT_ONCE = 4096 };
/* The rounds take at most a tenth of the time. */
enum { REST_FACTOR = 9 };
static const uint64_t SHORTEST_REST = 20 * MILLISECOND, NAP = 5 * MILLISECOND;

struct watched_network {
	struct tree_key key;
	ino_t namespace;
	int diag, endings; /* negative if there is none */
	bool opened, listed;
};

struct inode_entry {
	struct tree_key key;
	struct watched_socket *socket;
};

struct watcher {
	struct watch_result result;
	struct tree networks, inodes;
	uint64_t began, deaf_since;
	size_t endings;
	struct tcp_table table; /* for any use */
};

static struct watched_socket *note_socket(struct watcher *self, ino_t namespace, const struct tcp_connection *seen)
{
	struct watched_socket *socket =
		tree_get(&self->result.sockets, (struct tree_key){ seen->cookie, namespace }, sizeof(*socket));

	socket->namespace = namespace;
	socket->last = *seen;
	return socket;
}

static void list_sockets(struct watcher *self, struct watched_network *network)
{
	self->table.count = 0;
	if (network->diag < 0 || tcp_table_add_all(&self->table, network->diag))
		return;
	for (size_t index = 0; index < self->table.count; index++) {
		const struct tcp_connection *seen = &self->table.connections[index];
		struct watched_socket *socket = note_socket(self, network->namespace, seen);

		socket->last_round = self->result.rounds;
		if (!network->listed)
			socket->first = *seen;
		if (!seen->inode)
			continue;
		struct inode_entry *entry =
			tree_get(&self->inodes, (struct tree_key){ seen->inode, 0 }, sizeof(*entry));

		entry->socket = socket;
	}
	/* Only now, or a connection that has just ended would count with its whole life. */
	if (!network->listed && (network->endings < 0 || tcp_watch_endings(network->endings)))
		self->result.deaf = true;
	network->listed = true;
}

static void hear_endings(struct watcher *self, struct watched_network *network)
{
	self->table.count = 0;
	for (int count = 0; count < ENDINGS_AT_ONCE && network->endings >= 0; count++)
		if (!tcp_table_add_endings(&self->table, network->endings))
			break;
	for (size_t index = 0; index < self->table.count; index++)
		if (self->table.connections[index].tuple.peer_port)
			note_socket(self, network->namespace, &self->table.connections[index])->ending_heard = true;
	self->endings += self->table.count;
	if (self->endings < MOST_ENDINGS || network->endings < 0)
		return;
	self->deaf_since = self->deaf_since ?: clock_now();
	close(network->endings);
	network->endings = -1;
}

static void hear_all_endings(struct watcher *self)
{
	for (size_t index = 0; index < self->networks.count; index++)
		hear_endings(self, self->networks.records[index]);
}

/* The name is in brackets, and may hold any byte. */
static void read_stat(struct watched_process *process)
{
	FILE *file = process_open(process->pid, "stat");
	char text[1024];
	uint64_t user, kernel, childrens_user, childrens_kernel;

	text[file ? fread(text, 1, sizeof(text) - 1, file) : 0] = '\0';
	if (file)
		fclose(file);
	const char *open = strchr(text, '('), *close = strrchr(text, ')');

	if (!open || close <= open ||
	    sscanf(close, ") %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %" SCNu64 " %" SCNu64 " %" SCNu64 " %" SCNu64,
		   &user, &kernel, &childrens_user, &childrens_kernel) != 4)
		return;
	process->last = (struct cpu_ticks){ user + childrens_user, kernel + childrens_kernel };
	if (!*process->program)
		process->first = process->last;
	snprintf(process->program, sizeof(process->program), "%.*s", (int)(close - open - 1), open + 1);
}

static void add_holder(struct watched_socket *socket, struct watched_process *process)
{
	process->holds = true;
	process->busy |= socket->last.sent + socket->last.received > socket->first.sent + socket->first.received;
	for (size_t index = 0; index < socket->holder_count; index++)
		if (socket->holders[index] == process)
			return;
	socket->holders = resize(socket->holders, socket->holder_count + 1, sizeof(struct watched_process *));
	socket->holders[socket->holder_count++] = process;
}

static void list_descriptors(struct watcher *self, struct watched_process *process)
{
	char path[32], target[64];
	uint64_t sum = 0;

	snprintf(path, sizeof(path), "/proc/%d/fd", process->pid);
	DIR *folder = opendir(path);

	for (struct dirent *each; folder && (each = readdir(folder));) {
		ssize_t length = readlinkat(dirfd(folder), each->d_name, target, sizeof(target) - 1);

		target[length < 0 ? 0 : length] = '\0';
		if (strncmp(target, "socket:[", 8) != 0)
			continue;
		uint64_t inode = strtoull(target + 8, NULL, 10);
		const struct inode_entry *entry = tree_find(&self->inodes, (struct tree_key){ inode, 0 });

		sum += inode;
		if (entry)
			add_holder(entry->socket, process);
	}
	if (folder)
		closedir(folder);
	process->restless |= self->result.rounds > 1 && sum != process->inode_sum;
	process->inode_sum = sum;
}

static void meet_process(struct watcher *self, pid_t pid)
{
	struct watched_process *process =
		tree_get(&self->result.processes, (struct tree_key){ pid, 0 }, sizeof(*process));

	errno = 0;
	process->pid = pid;
	process->namespace = tcp_namespace_of(pid);
	self->result.denied += !process->first_round && errno == EACCES && process_needs_privilege(pid);
	process->first_round = process->first_round ?: self->result.rounds;
	process->last_round = self->result.rounds;
	process->restless |= process->first_round > 1;
	if (!process->namespace)
		return;
	struct watched_network *network =
		tree_get(&self->networks, (struct tree_key){ process->namespace, 0 }, sizeof(*network));

	if (network->opened)
		return;
	network->opened = true;
	network->namespace = process->namespace;
	network->diag = open_socket_beside(pid, AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG);
	network->endings = open_socket_beside(pid, AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG);
}

/* By namespace. Those whose sockets come and go are read first, while the listing is fresh. */
static int compare_turns(const void *first, const void *second)
{
	const struct watched_process *a = *(struct watched_process *const *)first;
	const struct watched_process *b = *(struct watched_process *const *)second;

	return (a->namespace > b->namespace) - (a->namespace < b->namespace) ?: b->restless - a->restless;
}

/* Returns the time that it has spent on what each round repeats. */
static uint64_t make_round(struct watcher *self)
{
	uint64_t began = clock_now();
	struct pid_list all = pid_list_of_all();
	struct watched_process **turns = resize(NULL, all.count, sizeof(struct watched_process *));

	self->result.rounds++;
	for (size_t index = 0; index < all.count; index++) {
		meet_process(self, all.pids[index]);
		turns[index] = tree_find(&self->result.processes, (struct tree_key){ all.pids[index], 0 });
	}
	qsort(turns, all.count, sizeof(struct watched_process *), compare_turns);
	for (size_t index = 0; index < all.count; index++) {
		ino_t namespace = turns[index]->namespace;

		if (!namespace)
			continue;
		if (!index || namespace != turns[index - 1]->namespace)
			list_sockets(self, tree_find(&self->networks, (struct tree_key){ namespace, 0 }));
		list_descriptors(self, turns[index]);
	}
	for (size_t index = 0; index < all.count; index++)
		if (turns[index]->holds)
			read_stat(turns[index]);
	uint64_t spent = clock_now() - began;

	/* They may not outlive the watch. */
	for (size_t index = 0; index < all.count; index++)
		if (turns[index]->busy)
			watch_examine(turns[index]);
	free(turns);
	free(all.pids);
	return spent;
}

static void rest_until(struct watcher *self, uint64_t end)
{
	for (uint64_t left; (left = clock_left(end));) {
		struct timespec nap = clock_timespec(least(left, NAP));

		nanosleep(&nap, NULL);
		hear_all_endings(self);
	}
}

/* Each network namespace takes two. */
static void allow_many_descriptors(void)
{
	struct rlimit limit;

	if (!getrlimit(RLIMIT_NOFILE, &limit))
		setrlimit(RLIMIT_NOFILE, &(struct rlimit){ limit.rlim_max, limit.rlim_max });
}

struct watch_result watch_host(uint64_t duration)
{
	static struct watcher self;
	uint64_t now = self.began = clock_now(), end = now + duration;

	allow_many_descriptors();
	while (now < end) {
		uint64_t rest = most(REST_FACTOR * make_round(&self), SHORTEST_REST);

		rest_until(&self, least(clock_now() + rest, end));
		now = clock_now();
	}
	make_round(&self);
	hear_all_endings(&self);
	self.result.seconds = (double)(now - self.began) / SECOND;
	self.result.heard_seconds = (double)(least(self.deaf_since ?: now, now) - self.began) / SECOND;
	for (size_t index = 0; index < self.networks.count; index++) {
		const struct watched_network *network = self.networks.records[index];

		self.result.unlisted += !network->listed;
		close(network->diag);
		close(network->endings);
	}
	return self.result;
}

static char *find_unit(pid_t pid)
{
	char text[FIELD_SIZE];
	const char *name = strrchr(process_field(pid, "cgroup", "0::", text), '/');
	const char *suffix = name ? strstr(name, ".service\n") : NULL;

	return suffix ? strndup(name + 1, suffix - name + strlen(".service") - 1) : NULL;
}

void watch_examine(struct watched_process *process)
{
	if (process->examined)
		return;
	process->examined = true;
	process->reach = program_reach(process->pid);
	process->unit = find_unit(process->pid);
}
