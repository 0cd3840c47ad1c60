/* Damaged copies of a program: whatever the answers are, reading must end, and stay within its buffers. */
#include "tests/lib/unit.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include "tools/elf_file.h"

enum { ROUNDS = 1500 };

static char path[32];

static int copy_of(const char *original)
{
	int from = open(original, O_RDONLY), fd = memfd_create("copy", 0);

	assert_true(from >= 0 && fd >= 0);
	while (sendfile(fd, from, NULL, 1 << 20) > 0)
		continue;
	close(from);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return fd;
}

/* Whether it passes libc by. */
static bool ask_everything(void)
{
	char interpreter[PATH_MAX];
	struct elf_file file;

	if (!elf_file_open(&file, path))
		return false;
	assert_false(elf_file_is_go(&file));
	if (elf_file_interpreter(&file, interpreter))
		assert_true(strlen(interpreter) < PATH_MAX);
	bool passes = elf_file_passes_libc_by(&file, "copy");

	elf_file_close(&file);
	return passes;
}

TEST(only_regular_elf_files_are_opened)
{
	struct elf_file file;
	char interpreter[PATH_MAX];

	assert_false(elf_file_open(&file, "/"));
	assert_false(elf_file_open(&file, "/dev/zero"));
	assert_false(elf_file_open(&file, "/proc/self/status"));
	assert_false(elf_file_open(&file, ""));
	assert_true(elf_file_open(&file, "/bin/sh"));
	assert_true(elf_file_interpreter(&file, interpreter));
	assert_non_null(strstr(interpreter, "/ld-"));
	assert_false(elf_file_passes_libc_by(&file, "sh"));
	elf_file_close(&file);
}

TEST(code_that_is_cut_off_is_not_called_clean)
{
	int fd = copy_of("/bin/sh");
	size_t refused = 0;

	for (off_t size = lseek(fd, 0, SEEK_END); size; size = size * 7 / 8) {
		assert_int_equal(ftruncate(fd, size), 0);
		refused += ask_everything();
	}
	assert_true(refused > 0);
	close(fd);
}

/* A random word of the file's header, of its program headers, or of its dynamic section. */
static off_t some_field(int fd)
{
	Elf64_Ehdr header;
	Elf64_Phdr segment = { 0 };

	assert_int_equal(pread(fd, &header, sizeof(header), 0), sizeof(header));
	for (off_t at = header.e_phoff; segment.p_type != PT_DYNAMIC; at += sizeof(segment))
		assert_int_equal(pread(fd, &segment, sizeof(segment), at), sizeof(segment));
	if (random() % 3 == 0)
		return segment.p_offset + random() % segment.p_filesz / 8 * 8;
	return random() % (header.e_phoff + header.e_phnum * sizeof(segment)) / 8 * 8;
}

TEST(wild_fields_are_harmless)
{
	static const uint64_t wild[] = { 0, 1, 0xffff, INT32_MAX, UINT32_MAX, INT64_MAX, UINT64_MAX - 8, UINT64_MAX };
	int fd = copy_of("/bin/sh");
	size_t refused = 0;

	for (int round = 0; round < ROUNDS; round++) {
		off_t fields[] = { some_field(fd), some_field(fd), some_field(fd) };
		uint64_t saved[3];

		for (int index = 0; index < 3; index++) {
			assert_int_equal(pread(fd, &saved[index], 8, fields[index]), 8);
			assert_int_equal(pwrite(fd, &wild[random() % 8], 8, fields[index]), 8);
		}
		refused += ask_everything();
		for (int index = 3; index--;)
			assert_int_equal(pwrite(fd, &saved[index], 8, fields[index]), 8);
	}
	assert_in_range(refused, 1, ROUNDS - 1);
	assert_false(ask_everything());
	close(fd);
}

int main(void)
{
	return unit_run("elf_file", NULL, NULL);
}
