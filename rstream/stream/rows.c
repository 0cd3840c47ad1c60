#include "rstream/stream/rows.h"

#include <sys/mman.h>

#include "rstream/base/hidden.h"
#include "rstream/base/shared.h"
#include "rstream/base/sys.h"

#define TABLE_SIZE (STATUS_ROWS * sizeof(struct status_row))

struct status_row rows_nowhere;

static struct {
	struct lock lock;
	struct status_row *rows;
	int fd;
	uint32_t taken, lowest_free;
} table = { .fd = -1 };

static void open_table(void)
{
	table.fd = shared_create(STATUS_NAME, TABLE_SIZE);
	table.rows = mmap(NULL, TABLE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, table.fd, 0);
	if (table.rows == MAP_FAILED) {
		table.rows = NULL;
		hidden_close(&table.fd);
		return;
	}
	madvise(table.rows, TABLE_SIZE, MADV_DONTFORK);
	table.rows[0].inode = STATUS_VERSION;
	table.lowest_free = 1;
}

struct status_row *rows_get(uint64_t inode)
{
	struct status_row *row = &rows_nowhere;

	lock(&table.lock);
	if (!table.rows)
		open_table();
	if (table.rows && table.taken < STATUS_ROWS - 1) {
		while (table.rows[table.lowest_free].inode)
			table.lowest_free++;
		row = &table.rows[table.lowest_free];
		*row = (struct status_row){ .reason = REASON_UPGRADING };
		row->inode = inode;
		table.rows[0].rows_used = most(table.rows[0].rows_used, table.lowest_free + 1);
		table.taken++;
	}
	unlock(&table.lock);
	return row;
}

void rows_put(struct status_row **row)
{
	if (*row == &rows_nowhere)
		return;
	lock(&table.lock);
	(*row)->inode = 0;
	table.lowest_free = least(table.lowest_free, *row - table.rows);
	if (--table.taken == 0) {
		munmap(table.rows, TABLE_SIZE);
		table.rows = NULL;
		hidden_close(&table.fd);
	}
	unlock(&table.lock);
	*row = &rows_nowhere;
}

void rows_hide(void)
{
	lock(&table.lock);
	hidden_close(&table.fd);
	unlock(&table.lock);
}

void rows_fall_silent(void)
{
	int fd = shared_create(STATUS_SILENT_NAME, 1);

	sys(mmap, NULL, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
	hidden_close(&fd);
	rows_hide();
}

void rows_forget(void)
{
	table = (typeof(table)){ .fd = -1 };
}
