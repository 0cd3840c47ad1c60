/* The status table as it grows, read as `fabsock status` reads it. */
#include "rstream/base/hidden.h"
#include "rstream/stream/status_table.h"
#include "tests/lib/unit.h"

static struct status_row *rows[STATUS_ROWS];

static uint64_t inode_of_row(uint32_t index)
{
	struct status_row row;

	assert_int_equal(pread(hidden_next(0), &row, sizeof row, index * sizeof row), sizeof row);
	return load_relaxed(&row.inode);
}

TEST(every_row_shows_in_the_file)
{
	struct status_header header;

	for (uint32_t i = STATUS_HEADER_ROWS; i < STATUS_ROWS; i++) {
		rows[i] = status_table_get(i);
		assert_int_equal(inode_of_row(i), i);
	}
	assert_int_equal(pread(hidden_next(0), &header, sizeof header, 0), sizeof header);
	assert_int_equal(load_relaxed(&header.rows_used), STATUS_ROWS);
	assert_ptr_equal(status_table_get(1), &status_table_nowhere);
	status_table_put(&rows[5000]);
	rows[5000] = status_table_get(7);
	assert_int_equal(inode_of_row(5000), 7);
	for (uint32_t i = STATUS_HEADER_ROWS; i < STATUS_ROWS; i++)
		status_table_put(&rows[i]);
	assert_int_equal(hidden_next(0), -1);
}

int main(void)
{
	return unit_run("rows", NULL, NULL);
}
