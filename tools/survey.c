#include "tools/survey.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "rstream/base/hidden.h"
#include "rstream/base/status.h"
#include "tools/command.h"

struct socket_entry {
	uint64_t inode;
	bool hidden;
};

struct process {
	pid_t pid;
	char program[16];
	enum reason usual_reason; /* of a stream without a row */
	struct socket_entry *sockets;
	size_t socket_count;
	int table; /* its status table, or -1 */
	struct status_row *rows;
	size_t row_count;
};

static FILE *open_file(pid_t pid, const char *name)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
	return fopen(path, "re");
}

static int open_error(void)
{
	return errno == ENOENT || errno == ESRCH ? -ESRCH : -EACCES;
}

static int read_maps(pid_t pid, enum reason *usual_reason)
{
	FILE *maps = open_file(pid, "maps");
	char line[PATH_MAX + 128];
	bool found = false;

	if (!maps)
		return open_error();
	while (fgets(line, sizeof(line), maps)) {
		found |= strstr(line, "/libfabsock-preload.so") || strstr(line, "/libfabsock.so");
		if (strstr(line, "/memfd:" STATUS_SILENT_NAME " "))
			*usual_reason = REASON_SECCOMP;
	}
	fclose(maps);
	return found ? 0 : -ENOEXEC;
}

/* A process chooses its own name, which must not steer the terminal or break the JSON. */
static void read_name(struct process *process)
{
	FILE *file = open_file(process->pid, "comm");

	if (!file)
		return;
	if (fgets(process->program, sizeof(process->program), file))
		process->program[strcspn(process->program, "\n")] = '\0';
	fclose(file);
	for (char *letter = process->program; *letter; letter++)
		if (*letter < ' ' || *letter > '~' || *letter == '"' || *letter == '\\')
			*letter = '?';
}

static uint64_t descriptor_limit(pid_t pid)
{
	FILE *limits = open_file(pid, "limits");
	uint64_t limit = UINT64_MAX;
	char line[256];

	if (!limits)
		return limit;
	while (fgets(line, sizeof(line), limits))
		sscanf(line, "Max open files %" SCNu64, &limit);
	fclose(limits);
	return limit;
}

static int read_descriptors(struct process *process)
{
	char path[64], target[64];
	uint64_t inode;
	int top = hidden_top(descriptor_limit(process->pid));

	snprintf(path, sizeof(path), "/proc/%d/fd", process->pid);
	DIR *folder = opendir(path);

	if (!folder)
		return open_error();
	for (struct dirent *entry; (entry = readdir(folder));) {
		ssize_t length = readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1);
		int fd = atoi(entry->d_name);

		target[length < 0 ? 0 : length] = '\0';
		if (process->table < 0 && strcmp(target, "/memfd:" STATUS_NAME " (deleted)") == 0)
			process->table = openat(dirfd(folder), entry->d_name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
		if (sscanf(target, "socket:[%" SCNu64 "]", &inode) != 1)
			continue;
		process->sockets = resize(process->sockets, process->socket_count + 1, sizeof(*process->sockets));
		process->sockets[process->socket_count++] =
			(struct socket_entry){ inode, fd >= hidden_floor(top) && fd < top };
	}
	closedir(folder);
	qsort(process->sockets, process->socket_count, sizeof(*process->sockets), compare_inodes);
	return 0;
}

static int read_rows(struct process *process)
{
	struct status_header first;

	if (process->table < 0 || pread(process->table, &first, sizeof(first), 0) != sizeof(first) || !first.version)
		return 0;
	if (first.version != STATUS_VERSION)
		return -EPROTO;
	size_t count = least(most(first.rows_used, STATUS_HEADER_ROWS), STATUS_ROWS) - STATUS_HEADER_ROWS,
	       size = sizeof(struct status_row);

	process->rows = resize(process->rows, count, size);
	ssize_t length = pread(process->table, process->rows, count * size, STATUS_HEADER_ROWS * size);

	process->row_count = length < 0 ? 0 : length / size;
	qsort(process->rows, process->row_count, size, compare_inodes);
	return 0;
}

static const struct tcp_table *table_for(struct survey *self, pid_t pid)
{
	ino_t namespace = tcp_namespace_of(pid);
	struct tcp_table table;

	for (size_t index = 0; index < self->table_count; index++)
		if (self->tables[index].namespace == namespace)
			return &self->tables[index];
	if (tcp_table_read(&table, pid)) {
		free(table.connections);
		return NULL;
	}
	self->tables = resize(self->tables, self->table_count + 1, sizeof(table));
	self->tables[self->table_count] = table;
	return &self->tables[self->table_count++];
}

static void add_stream(struct survey *self, const struct process *process, const struct tcp_connection *connection,
		       const struct status_row *row)
{
	struct surveyed_stream stream = { .kernel = *connection, .pid = process->pid, .reason = process->usual_reason };

	memcpy(stream.program, process->program, sizeof(stream.program));
	if (row) {
		stream.transport = row->transport;
		stream.reason = row->reason;
		stream.fast_sent = row->fast_sent;
		stream.fast_received = row->fast_received;
		for (char *letter = stream.transport.provider; letter < stream.transport.provider + PROVIDER_NAME_SIZE;
		     letter++)
			if (*letter < '0' || *letter > 'z' || *letter == '\\')
				*letter = '\0';
	}
	self->streams = resize(self->streams, self->count + 1, sizeof(stream));
	self->streams[self->count++] = stream;
}

static int join(struct survey *self, const struct process *process)
{
	const struct tcp_table *table = table_for(self, process->pid);
	uint64_t listed = 0;

	if (!table)
		return tcp_namespace_of(process->pid) ? -ENETUNREACH : -ESRCH;
	for (size_t index = 0; index < process->socket_count; index++) {
		const struct socket_entry *entry = &process->sockets[index];
		const struct tcp_connection *connection = tcp_table_find(table, entry->inode);
		const struct status_row *row =
			bsearch(entry, process->rows, process->row_count, sizeof(*row), compare_inodes);
		/* Control channels and the providers' connections are TCP too, and lie in the library's range. */
		bool ours = !row && entry->hidden && process->table >= 0;

		if (!connection || ours || entry->inode == listed)
			continue;
		add_stream(self, process, connection, row);
		listed = entry->inode;
	}
	return 0;
}

int survey_add(struct survey *self, pid_t pid)
{
	enum reason usual_reason = REASON_NOT_BUSY;
	int error = read_maps(pid, &usual_reason);

	if (error)
		return error;
	struct process process = { .pid = pid,
				   .usual_reason = usual_reason,
				   .table = -1,
				   .sockets = resize(NULL, 0, sizeof(*process.sockets)),
				   .rows = resize(NULL, 0, sizeof(*process.rows)) };

	read_name(&process);
	error = read_descriptors(&process) ?: read_rows(&process);
	if (!error && process.socket_count)
		error = join(self, &process);
	if (process.table >= 0)
		close(process.table);
	free(process.sockets);
	free(process.rows);
	return error;
}

void survey_free(struct survey *self)
{
	for (size_t index = 0; index < self->table_count; index++)
		free(self->tables[index].connections);
	free(self->tables);
	free(self->streams);
	*self = (struct survey){ 0 };
}
