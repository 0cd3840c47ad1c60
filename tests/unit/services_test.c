#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <arpa/inet.h>
#include <cmocka.h>

#include "rstream/upgrade/parts.h"

enum { UPGRADE_AFTER = 128, SHORT_LIFE = 150, LONG_LIFE = 100000 };

/* One entry of the pool serves every connection. */
static struct stream stream;

static void begin(uint64_t kernel_calls)
{
	stream_init(&stream, -1, true);
	inet_pton(AF_INET6, "::ffff:192.0.2.1", &stream.anchor.tuple.local);
	inet_pton(AF_INET6, "::ffff:192.0.2.2", &stream.anchor.tuple.peer);
	stream.anchor.tuple.peer_port = 80;
	stream.heat = kernel_calls;
}

static void a_long_life_is_not_inherited_by_the_next_streams(void **state)
{
	(void)state;
	settings.upgrade_after = UPGRADE_AFTER;
	begin(UPGRADE_AFTER);
	stream.link_calls = LONG_LIFE;
	services_note_remote_life(&stream);
	begin(UPGRADE_AFTER);
	assert_false(services_postpone(&stream));
	for (int i = 0; i < 10; i++) {
		begin(SHORT_LIFE);
		services_note_remote_life(&stream);
	}
	begin(UPGRADE_AFTER);
	assert_true(services_postpone(&stream));
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_long_life_is_not_inherited_by_the_next_streams) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
