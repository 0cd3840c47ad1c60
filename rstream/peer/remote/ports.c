#include "rstream/peer/remote/ports.h"

#include "rstream/base/settings.h"

/* An odd step visits every number, and this one spreads the numbers of any range evenly. */
enum { STEP = 40503, LONGEST_ROW = 256 };

static uint16_t walk(uint16_t port, int step)
{
	do
		port += step;
	while (port < settings.side_port_first || port > settings.side_port_last);
	return port;
}

uint16_t ports_after(uint16_t port)
{
	return walk(port, STEP);
}

uint16_t ports_before(uint16_t port)
{
	return walk(port, -STEP);
}

uint16_t ports_own(uint16_t client_port)
{
	return ports_after(client_port);
}

unsigned ports_row_length(void)
{
	return least(settings.side_port_last - settings.side_port_first + 1, LONGEST_ROW);
}
