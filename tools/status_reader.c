#include "tools/status_reader.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tools/command.h"
#include "tools/tcp_table.h"
#include "tools/text.h"

enum { MOST_TRIES = 1000, RETRY_MICROSECONDS = 200, LONGEST_DATA = 1 << 20 };

static void add_row(struct process *process, struct status_row *row)
{
	if (!row->inode)
		return;
	for (char *letter = row->transport.provider; letter < row->transport.provider + PROVIDER_NAME_SIZE; letter++)
		if (*letter < '0' || *letter > 'z' || *letter == '\\')
			*letter = '\0';
	process->rows = resize(process->rows, process->row_count + 1, sizeof(*row));
	memcpy(&process->rows[process->row_count++], row, sizeof(*row));
}

/* A process that is stopped in the middle of a change uses up the tries, for all of its rows together. */
static void copy_row(struct status_row *copy, const struct status_row *row, unsigned *tries)
{
	for (;; usleep(RETRY_MICROSECONDS)) {
		uint32_t sequence = row->sequence;

		memcpy(copy, row, sizeof(*row));
		atomic_thread_fence(memory_order_acquire);
		if ((sequence % 2 == 0 && sequence == row->sequence) || ++*tries > MOST_TRIES)
			return;
	}
}

static void take_facts(struct process *process, const struct status_facts *facts, const char *inline_object)
{
	process->has_facts = true;
	memcpy(&process->facts, facts, sizeof(*facts));
	process->facts.release[sizeof(facts->release) - 1] = '\0';
	make_printable(process->facts.release);
	process->facts.settings[sizeof(facts->settings) - 1] = '\0';
	memcpy(process->inline_object, inline_object, STATUS_OBJECT_SIZE - 1);
	make_printable(process->inline_object);
}

static void read_rows(struct process *process, const char *table, size_t size)
{
	const struct status_header *header = (const void *)table;
	const struct status_row *rows = (const void *)table;
	uint64_t *bytes = process->facts.totals.bytes;
	unsigned tries = 0;

	take_facts(process, &header->facts, header->inline_object);
	for (size_t index = STATUS_HEADER_ROWS; index < least(header->rows_used, size / sizeof(*rows)); index++) {
		struct status_row row;

		copy_row(&row, &rows[index], &tries);
		for (unsigned path = PATH_KERNEL + 1; path < STATUS_PATHS; path++)
			bytes[path] += row.carried[path - 1];
		if (row.transport.path != PATH_KERNEL && row.transport.path < STATUS_PATHS)
			bytes[row.transport.path] += row.fast_sent + row.fast_received - row.settled;
		add_row(process, &row);
	}
}

int status_read_table(struct process *process, int fd)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct stat file;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &file) ||
	    file.st_size < (off_t)sizeof(struct status_header))
		return 0;
	size_t size = least(file.st_size, STATUS_ROWS * sizeof(struct status_row));
	char *table = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);

	if (table == MAP_FAILED)
		return 0;
	uint64_t version = ((const struct status_header *)table)->version;

	if (version == STATUS_VERSION)
		read_rows(process, table, size);
	munmap(table, size);
	qsort(process->rows, process->row_count, sizeof(*process->rows), compare_inodes);
	return version && version != STATUS_VERSION ? -EPROTO : 0;
}

static int take_record(struct process *process, const char *bytes, size_t length, uint64_t address)
{
	struct status_record record = { 0 };

	memcpy(&record, bytes, least(length, sizeof(record)));
	if (record.version != STATUS_VERSION)
		return record.version ? -EPROTO : 0;
	if (!process->has_facts)
		take_facts(process, &record.facts, record.inline_object);
	for (unsigned shard = 0; shard < STATUS_SHARDS; shard++)
		process->facts.totals.bytes[PATH_KERNEL] += record.kernel[shard].bytes;
	process->knows_kernel_bytes = true;
	process->predates_totals = memcmp(record.totals.tag, TOTALS_TAG, sizeof TOTALS_TAG) != 0;
	process->family = process->predates_totals || !record.totals.table ? 0 : record.totals.family;
	process->locator_address = address + offsetof(struct status_record, totals);
	return 0;
}

int status_read_record(struct process *process, int memory, uint64_t start, uint64_t end)
{
	size_t size = least(end - start, LONGEST_DATA), magic_size = strlen(STATUS_MAGIC);
	char *data = resize(NULL, size, 1);
	ssize_t length = pread(memory, data, size, start);
	char *found = length > 0 ? memmem(data, length, STATUS_MAGIC, magic_size) : NULL;
	int error = found ? take_record(process, found, data + length - found, start + (found - data)) : 0;

	free(data);
	return error;
}

/* One open file shows one program's memory, even past an exec. */
bool status_read_totals(const struct process *process, struct totals_table *copy)
{
	FILE *memory = process->family ? process_open(process->pid, "mem") : NULL;
	struct totals_locator locator;

	if (!memory)
		return false;
	bool copied = pread(fileno(memory), &locator, sizeof(locator), process->locator_address) == sizeof(locator) &&
		      locator.family == process->family &&
		      pread(fileno(memory), copy, sizeof(*copy), (uintptr_t)locator.table) == sizeof(*copy);

	fclose(memory);
	return copied;
}
