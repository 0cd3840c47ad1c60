#include "tools/metrics_history.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/command.h"
#include "tools/draft.h"

#define LABEL "fabsock-state-1"
#define LABEL_OF_ANY_VERSION "fabsock-state-"

enum { OLDEST = 60, MOST_ENTRIES = 1 << 16, COUNTERS = sizeof(struct status_totals) / sizeof(uint64_t) };

struct state_header {
	char label[sizeof LABEL];
	uint64_t checksum;
};

/* FNV-1a */
static uint64_t checksum(const struct metrics_history *self)
{
	const unsigned char *bytes = (const void *)self->entries;
	uint64_t sum = UINT64_C(0xcbf29ce484222325);

	for (size_t index = 0; index < self->count * sizeof(*self->entries); index++)
		sum = (sum ^ bytes[index]) * UINT64_C(0x100000001b3);
	return sum;
}

/* The run that we waited for has put another file in its place. */
static int open_locked(const char *path, struct stat *file)
{
	for (;;) {
		int fd = open(path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600);
		struct stat named;

		if (fd < 0 || fstat(fd, file))
			fail(EXIT_FAILURE, "cannot open %s: %s", path, strerror(errno));
		if (!S_ISREG(file->st_mode) || file->st_uid != geteuid())
			fail(EXIT_FAILURE, "%s is not a regular file of yours, and is left alone", path);
		if (flock(fd, LOCK_EX))
			fail(EXIT_FAILURE, "cannot lock %s: %s", path, strerror(errno));
		if (!lstat(path, &named) && named.st_ino == file->st_ino)
			return fd;
		close(fd);
	}
}

static void load(struct metrics_history *self, size_t size)
{
	struct state_header header = { 0 };
	bool has_header = read(self->lock, &header, sizeof(header)) == sizeof(header);

	/* A crash may leave zeros. */
	if (*header.label &&
	    strncmp(header.label, LABEL_OF_ANY_VERSION, least(size, strlen(LABEL_OF_ANY_VERSION))) != 0)
		fail(EXIT_FAILURE, "%s is not a state file, and is left alone", self->path);
	self->count = has_header ? least((size - sizeof(header)) / sizeof(*self->entries), MOST_ENTRIES) : 0;
	self->entries = resize(self->entries, self->count, sizeof(*self->entries));
	ssize_t length = self->count * sizeof(*self->entries);

	if (memcmp(header.label, LABEL, sizeof LABEL) != 0 || read(self->lock, self->entries, length) != length ||
	    header.checksum != checksum(self)) {
		complain("%s is damaged or of another version, so the totals start again", self->path);
		self->count = 0;
	}
	for (size_t index = 0; index < self->count; index++)
		self->entries[index].age++;
}

struct metrics_history metrics_history_open(const char *path)
{
	struct metrics_history self = { .entries = resize(NULL, 0, sizeof(*self.entries)), .path = path };
	struct stat file;

	if (!path)
		return self;
	self.lock = open_locked(path, &file);
	if (file.st_size)
		load(&self, file.st_size);
	return self;
}

/* A family stays the same when its program takes another name. */
static bool matches(const struct history_entry *entry, uint64_t family, const struct subject *subject)
{
	return entry->family == family && entry->subject.key == subject->key &&
	       (family || strcmp(entry->subject.program, subject->program) == 0);
}

/* Returns SIZE_MAX when there is no room. */
static size_t find(struct metrics_history *self, uint64_t family, const struct subject *subject)
{
	size_t index = 0;

	while (index < self->count && !matches(&self->entries[index], family, subject))
		index++;
	if (index == MOST_ENTRIES)
		return SIZE_MAX;
	if (index == self->count) {
		self->entries = resize(self->entries, ++self->count, sizeof(*self->entries));
		self->entries[index] = (struct history_entry){ .family = family, .subject = *subject };
	}
	self->entries[index].age = 0;
	return index;
}

void metrics_history_add(struct metrics_history *self, uint64_t family, const struct subject *subject,
			 const struct status_totals *reading)
{
	size_t total_at = find(self, 0, subject), last_at = find(self, family, subject);

	if (total_at == SIZE_MAX || last_at == SIZE_MAX)
		return;
	uint64_t *total = (uint64_t *)&self->entries[total_at].totals,
		 *last = (uint64_t *)&self->entries[last_at].totals;
	const uint64_t *now = (const uint64_t *)reading;

	for (size_t index = 0; index < COUNTERS; index++) {
		uint64_t gain = now[index] - least(last[index], now[index]);

		last[index] += gain;
		total[index] += least(gain, UINT64_MAX - total[index]);
	}
}

void metrics_history_save(struct metrics_history *self)
{
	struct draft draft;
	size_t kept = 0;

	if (!self->path)
		return;
	if (self->count == MOST_ENTRIES)
		complain("%s is full at %d entries, so new services are left out", self->path, MOST_ENTRIES);
	for (size_t index = 0; index < self->count; index++)
		if (self->entries[index].age < OLDEST)
			self->entries[kept++] = self->entries[index];
	self->count = kept;
	draft_begin(&draft, self->path);
	fwrite(&(struct state_header){ LABEL, checksum(self) }, sizeof(struct state_header), 1, draft.out);
	fwrite(self->entries, sizeof(*self->entries), self->count, draft.out);
	int successor = dup(fileno(draft.out));

	flock(successor, LOCK_EX);
	draft_finish(&draft, 0600);
	close(self->lock);
	self->lock = successor;
}

void metrics_history_close(struct metrics_history *self)
{
	if (self->path)
		close(self->lock);
	free(self->entries);
}
