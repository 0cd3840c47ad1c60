#include "rstream/stream/status_table.h"

#include <sys/mman.h>

#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/base/sys.h"

/* The file is sparse, and is mapped a part at a time: mlockall and RLIMIT_AS count every page that is mapped. */
enum { PART_SIZE = 1 << 16, PART_ROWS = PART_SIZE / sizeof(struct status_row), PARTS = STATUS_ROWS / PART_ROWS };

_Static_assert(PART_SIZE % sizeof(struct status_row) == 0, "no row lies across two parts");

struct status_row status_table_nowhere;

static struct {
	struct lock lock;
	struct status_row *parts[PARTS];
	int fd;
	uint32_t mapped, taken, lowest_free;
} table = { .lock = LOCK_OF(RANK_STATUS_TABLE), .fd = -1 };

static struct status_row *row_at(uint32_t index)
{
	return &table.parts[index / PART_ROWS][index % PART_ROWS];
}

static uint32_t index_of(const struct status_row *row)
{
	uint32_t part = 0;

	while ((uintptr_t)row - (uintptr_t)table.parts[part] >= PART_SIZE)
		part++;
	return part * PART_ROWS + (row - table.parts[part]);
}

/* Once the descriptor is given up, further rows are private. */
static bool map_part(void)
{
	bool seen = hidden_is(table.fd);
	void *part = mmap(NULL, PART_SIZE, PROT_READ | PROT_WRITE, seen ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS,
			  seen ? table.fd : -1, (off_t)table.mapped * PART_SIZE);

	if (part == MAP_FAILED)
		return false;
	madvise(part, PART_SIZE, MADV_DONTFORK);
	table.parts[table.mapped++] = part;
	return true;
}

static void close_table(void)
{
	while (table.mapped)
		munmap(table.parts[--table.mapped], PART_SIZE);
	hidden_close(&table.fd);
}

static bool open_table(void)
{
	table.fd = shared_create(STATUS_NAME, STATUS_ROWS * sizeof(struct status_row));
	if (table.fd < 0 || !map_part()) {
		close_table();
		return false;
	}
	row_at(0)->inode = STATUS_VERSION;
	table.lowest_free = 1;
	return true;
}

static bool make_room(void)
{
	if (!table.mapped)
		return open_table();
	return table.taken + 1 < table.mapped * PART_ROWS || (table.mapped < PARTS && map_part());
}

struct status_row *status_table_get(uint64_t inode)
{
	struct status_row *row = &status_table_nowhere;

	lock(&table.lock);
	if (make_room()) {
		while (row_at(table.lowest_free)->inode)
			table.lowest_free++;
		row = row_at(table.lowest_free);
		*row = (struct status_row){ .reason = REASON_UPGRADING };
		row->inode = inode;
		row_at(0)->rows_used = most(row_at(0)->rows_used, table.lowest_free + 1);
		table.taken++;
	}
	unlock(&table.lock);
	return row;
}

void status_table_put(struct status_row **row)
{
	if (*row == &status_table_nowhere)
		return;
	lock(&table.lock);
	(*row)->inode = 0;
	table.lowest_free = least(table.lowest_free, index_of(*row));
	if (--table.taken == 0)
		close_table();
	unlock(&table.lock);
	*row = &status_table_nowhere;
}

void status_table_hide(void)
{
	lock(&table.lock);
	hidden_close(&table.fd);
	unlock(&table.lock);
}

void status_table_fall_silent(void)
{
	int fd = shared_create(STATUS_SILENT_NAME, 1);

	sys(mmap, NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
	hidden_close(&fd);
	status_table_hide();
}

void status_table_forget(void)
{
	table = (typeof(table)){ .lock = LOCK_OF(RANK_STATUS_TABLE), .fd = -1 };
}
