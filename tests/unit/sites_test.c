/* The site finders, on code as compilers write it and on bytes that only look like it. */
#include <sys/mman.h>

#include "rstream/base/common.h"
#include "scan/sites.h"
#include "scan/x86.h"
#include "tests/lib/unit.h"

enum { NO_SITE = -2, LONGEST_SAMPLE = 512 };

typedef bool site_finder(const uint8_t *code, size_t size, struct site *site);

/* Takes bytes such as "0f 05", or with a `width` of 4, words such as "d4000001". */
static size_t parse(const char *text, size_t width, uint8_t code[LONGEST_SAMPLE])
{
	size_t size = 0;

	for (char *end; *text; text = end, size += width)
		memcpy(code + size, &(uint32_t){ strtoul(text, &end, 16) }, width);
	return size;
}

static struct site only_site(site_finder *next, const uint8_t *code, size_t size)
{
	struct site site = { 0 };

	if (!next(code, size, &site))
		return (struct site){ .number = NO_SITE };

	struct site further = site;

	assert_false(next(code, size, &further));
	return site;
}

static struct site x86(const char *text)
{
	uint8_t code[LONGEST_SAMPLE];

	return only_site(sites_next_x86_64, code, parse(text, 1, code));
}

static struct site aarch64(const char *text)
{
	uint8_t code[LONGEST_SAMPLE];

	return only_site(sites_next_aarch64, code, parse(text, 4, code));
}

TEST(x86_instructions_have_their_lengths)
{
	static const char *const samples[] = {
		"c3",
		"f3 0f 1e fa", /* endbr64 */
		"66 2e 0f 1f 84 00 00 00 00 00", /* a long nop */
		"48 b8 01 02 03 04 05 06 07 08", /* movabs */
		"66 b8 01 02", /* mov $, %ax */
		"48 8b 05 01 02 03 04", /* mov (%rip), %rax */
		"64 48 8b 04 25 28 00 00 00", /* mov %fs:40, %rax */
		"48 c7 44 24 08 01 02 03 04", /* movq $, 8(%rsp) */
		"f6 c1 01", /* test $1, %cl */
		"f7 d8", /* neg */
		"f7 07 01 02 03 04", /* testl $, (%rdi) */
		"0f 84 01 02 03 04", /* je */
		"66 0f 3a 0f c1 08", /* palignr */
		"66 0f 38 00 c1", /* pshufb */
		"c5 f8 77", /* vzeroupper */
		"c4 e3 7d 18 c1 01", /* vinsertf128 */
		"62 f1 7c 48 10 47 01", /* vmovups 64(%rdi), %zmm0 */
	};
	uint8_t code[LONGEST_SAMPLE] = { 0 };

	for (size_t i = 0; i < ARRAY_LENGTH(samples); i++) {
		size_t length = parse(samples[i], 1, code);

		assert_int_equal(x86_decode(code, sizeof code).length, length);
		assert_int_equal(x86_decode(code, length).length, length);
	}
}

TEST(x86_numbers_are_followed)
{
	assert_int_equal(x86("b8 01 00 00 00 0f 05").number, 1);
	assert_int_equal(x86("48 c7 c0 e8 00 00 00 49 89 ca 0f 05").number, 232);
	assert_int_equal(x86("31 c0 48 89 df 0f 05").number, 0); /* xor %eax, %eax */
	assert_int_equal(x86("6a 03 58 0f 05").number, 3); /* push $3; pop %rax */
	assert_int_equal(x86("41 b8 07 00 00 00 44 89 c0 0f 05").number, 7); /* through %r8d */
	assert_int_equal(x86("bb 07 00 00 00 e8 00 00 00 00 89 d8 0f 05").number, 7); /* a call keeps %ebx */
	assert_int_equal(x86("41 b8 ca 00 00 00 eb 00 44 89 c0 0f 05").number, 202); /* a loop around futex */
	assert_int_equal(x86("be 21 54 00 00 b8 10 00 00 00 0f 05").command, 0x5421);
	assert_int_equal(x86("b8 10 00 00 00 0f 05").command, SITE_UNKNOWN);
}

TEST(x86_numbers_are_not_guessed)
{
	assert_int_equal(x86("48 89 f8 48 89 f7 0f 05").number, SITE_UNKNOWN); /* an argument */
	assert_int_equal(x86("b8 27 00 00 00 48 8b 45 f8 0f 05").number, SITE_UNKNOWN); /* from the stack */
	assert_int_equal(x86("b8 27 00 00 00 0f 44 c1 0f 05").number, SITE_UNKNOWN); /* cmove */
	assert_int_equal(x86("b8 27 00 00 00 83 c0 02 0f 05").number, SITE_UNKNOWN); /* add */
	assert_int_equal(x86("b8 27 00 00 00 e8 00 00 00 00 0f 05").number, SITE_UNKNOWN); /* a call's result */
	assert_int_equal(x86("bf 27 00 00 00 c3 48 89 f8 0f 05").number, SITE_UNKNOWN); /* another function's %edi */
}

TEST(x86_lookalikes_are_no_sites)
{
	assert_int_equal(x86("b8 01 00 00 00 e8 0f 05 00 00").number, NO_SITE); /* in a call */
	assert_int_equal(x86("31 c0 48 8d 35 10 0f 05 00").number, NO_SITE); /* in an address */
	assert_int_equal(x86("31 c0 83 e1 0f 05 01 00 00 00").number, NO_SITE); /* across two instructions */
	assert_int_equal(x86("31 c0 c3 06 07 0e 16 d6 27 0f 05").number, NO_SITE); /* in a table */
}

TEST(x86_sites_are_found_at_every_offset)
{
	static const uint8_t call[] = { 0xb8, 0x2c, 0, 0, 0, 0x0f, 0x05 };
	uint8_t code[300];

	for (size_t offset = 0; offset + sizeof call <= sizeof code; offset++) {
		memset(code, 0x90, sizeof code);
		memcpy(code + offset, call, sizeof call);

		struct site site = only_site(sites_next_x86_64, code, sizeof code);

		assert_int_equal(site.number, 44);
		assert_int_equal(site.end, offset + sizeof call);
	}
}

TEST(aarch64_numbers_are_followed)
{
	assert_int_equal(aarch64("d2800808 d4000001").number, 64); /* mov x8, 64 */
	assert_int_equal(aarch64("528002c8 aa1303e0 d4000001").number, 22); /* mov w8, 22; mov x0, x19 */
	assert_int_equal(aarch64("d2800733 94000010 aa1303e8 d4000001").number, 57); /* a call keeps x19 */
	assert_int_equal(aarch64("d2800808 f90007e8 a90127e8 d4000001").number, 64); /* str and stp of x8 */
	assert_int_equal(aarch64("d28003a8 528a8421 d4000001").command, 0x5421);
	assert_int_equal(aarch64("d2800808 d4000002 d65f03c0").number, NO_SITE); /* hvc */
}

TEST(aarch64_numbers_are_not_guessed)
{
	assert_int_equal(aarch64("aa0003e8 d4000001").number, SITE_UNKNOWN); /* an argument */
	assert_int_equal(aarch64("d2801588 f94007e8 d4000001").number, SITE_UNKNOWN); /* ldr */
	assert_int_equal(aarch64("d2801588 a94123e7 d4000001").number, SITE_UNKNOWN); /* the second of ldp */
	assert_int_equal(aarch64("d2801588 91000508 d4000001").number, SITE_UNKNOWN); /* add */
	assert_int_equal(aarch64("d2801588 94000010 d4000001").number, SITE_UNKNOWN); /* after a call */
	assert_int_equal(aarch64("d2801580 d65f03c0 aa0003e8 d4000001").number, SITE_UNKNOWN); /* another function's */
}

/* The page lies between two that cannot be read. */
TEST(nothing_is_read_beyond_the_code)
{
	size_t size = getpagesize(), sites = 0;
	uint8_t *pages = mmap(NULL, 3 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *code = pages + size;
	uint32_t seed = 1;

	assert_int_equal(mprotect(code, size, PROT_READ | PROT_WRITE), 0);
	for (size_t round = 0; round < 2000; round++) {
		for (size_t i = 0; i < size; i++)
			code[i] = (seed = seed * 1103515245 + 12345) >> 16;
		memcpy(code + round % 32, (uint8_t[]){ 0x0f, 0x05 }, 2);
		memcpy(code + size - 2 - round % 32, (uint8_t[]){ 0x0f, 0x05 }, 2);
		memcpy(code + 32, &(uint32_t){ 0xd4000001 }, 4);
		for (struct site site = { 0 }; sites_next_x86_64(code, size, &site); sites++)
			assert_in_range(site.end, 2, size);
		for (struct site site = { 0 }; sites_next_aarch64(code, size, &site); sites++)
			assert_in_range(site.end, 4, size);
	}
	assert_true(sites > 2000);
	munmap(pages, 3 * size);
}

int main(void)
{
	return unit_run("sites", NULL, NULL);
}
