/* cmocka, with tests that register themselves. They run in the order of their definitions. */
#pragma once

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

static struct {
	struct CMUnitTest tests[128];
	size_t count;
} unit;

static inline void add_tests(const struct CMUnitTest *test)
{
	for (; test->name; test++) {
		if (unit.count == sizeof unit.tests / sizeof *test)
			abort();
		unit.tests[unit.count++] = *test;
	}
}

/* The fixtures are those of the whole group, or NULL. */
static inline int unit_run(const char *group, CMFixtureFunction set_up, CMFixtureFunction tear_down)
{
	return _cmocka_run_group_tests(group, unit.tests, unit.count, set_up, tear_down);
}

/* Defines a test that runs once for each of the further arguments, which are cmocka's entries. */
#define TEST_AS(name, ...)                                                                                             \
	static void name(void **state);                                                                                \
	__attribute__((constructor)) static void add_##name(void)                                                      \
	{                                                                                                              \
		add_tests((struct CMUnitTest[]){ __VA_ARGS__, { 0 } });                                                \
	}                                                                                                              \
	static void name(__attribute__((unused)) void **state)

#define TEST_WITH(name, set_up, tear_down) TEST_AS(name, cmocka_unit_test_setup_teardown(name, set_up, tear_down))
#define TEST(name) TEST_WITH(name, NULL, NULL)
