#include "rstream/protocol/window.h"

enum { LENGTH_BITS = 19, UNIT_BITS = 7, RECEIVE_SHIFT = LENGTH_BITS + UNIT_BITS };

static uint32_t length_in(uint32_t word)
{
	return word & ((1U << LENGTH_BITS) - 1);
}

static uint64_t freed_in(const struct window *window, uint32_t word)
{
	return (uint64_t)(word >> LENGTH_BITS & ((1U << UNIT_BITS) - 1)) * (window->size / WINDOW_UNITS);
}

static uint32_t receives_in(uint32_t word)
{
	return word >> RECEIVE_SHIFT;
}

static bool takes_receive(const struct window *window, uint32_t word)
{
	return !window->free_writes || !length_in(word) || word == WINDOW_FAREWELL;
}

static uint32_t room_before_wrap(const struct window *window, uint64_t offset)
{
	return window->size - (offset & (window->size - 1));
}

bool window_size_is_valid(uint64_t size)
{
	return size >= WINDOW_SMALLEST && size <= WINDOW_LARGEST && !(size & (size - 1));
}

void window_init(struct window *window, uint32_t size, uint32_t receives)
{
	*window = (struct window){ .size = size, .receives = receives };
}

void window_open(struct window *window, uint32_t peer_receives)
{
	window->credits = window->peer_receives = peer_receives;
}

/*
 * The last credit goes only to a message that gives receives back. Both ends can then be without credits only while
 * such a message is on its way.
 */
static bool update_is_due(const struct window *window)
{
	if (window->owed >= window->receives / 2)
		return window->credits > 0;
	return window->credits > 1 &&
	       (window->must_speak || window_bytes_are_due(window->size, window->consumed - window->credited));
}

static uint32_t sendable(const struct window *window)
{
	if (window->credits <= WINDOW_RESERVED && !window->free_writes)
		return 0;
	return least(least(window->written - window->sent, WINDOW_LONGEST_WRITE),
		     room_before_wrap(window, window->sent));
}

bool window_next(const struct window *window, struct window_message *message)
{
	uint32_t length = sendable(window);

	if (window->must_listen || window->has_left)
		return false;
	if (window->leaving && !length && window->credits > WINDOW_RESERVED) {
		*message = (struct window_message){ .word = WINDOW_FAREWELL };
		return true;
	}
	if (!length && !update_is_due(window))
		return false;

	uint32_t units = (window->consumed - window->credited) >> __builtin_ctz(window->size / WINDOW_UNITS);

	message->word = length | units << LENGTH_BITS | window->owed << RECEIVE_SHIFT;
	message->position = window->sent & (window->size - 1);
	message->length = length;
	return true;
}

void window_commit(struct window *window, const struct window_message *message)
{
	window->sent += message->length;
	window->credited += freed_in(window, message->word);
	window->owed -= receives_in(message->word);
	window->credits -= takes_receive(window, message->word);
	window->must_speak = false;
	window->has_left = message->word == WINDOW_FAREWELL;
}

bool window_accept(struct window *window, uint32_t word)
{
	uint32_t length = length_in(word);

	if (window->owed == window->receives && takes_receive(window, word))
		return false;
	if (word == WINDOW_FAREWELL) {
		window->peer_has_left = true;
		return true;
	}
	if (length > WINDOW_LONGEST_WRITE || length > room_before_wrap(window, window->received) ||
	    window->received + length > window->credited + window->size)
		return false;
	if (freed_in(window, word) > window->sent - window->acked ||
	    receives_in(word) > window->peer_receives - window->credits)
		return false;
	window->received += length;
	window->acked += freed_in(window, word);
	window->credits += receives_in(word);
	window->owed += takes_receive(window, word);
	window->must_listen = false;
	return true;
}
