#!/usr/bin/env bats
# The model checker must object to shipped code with a fault in it.

load ../../lib/helpers

SHIPPED=("$SOURCE"/rstream/{protocol/epoch.c,session/*.c,link/shm/shm.c})

compile() {
	"${CC:-cc}" -std=gnu11 -O1 -D_GNU_SOURCE -DFABSOCK_CHECKS -I"$SOURCE" "$@"
}

setup_file() {
	cd "$BATS_FILE_TMPDIR" || return
	compile -c "$BATS_TEST_DIRNAME"/*.c "${SHIPPED[@]}"
}

# objects MEDIUM COMPLAINT FUNCTION EDIT: applies the sed command EDIT within FUNCTION.
objects() {
	local file

	cd "$BATS_TEST_TMPDIR" || return
	file=$(grep -l "^[a-z].* $3(" "${SHIPPED[@]}")
	sed "/^[a-z].* $3(/,/^}/ $4" "$file" >"${file##*/}"
	run -1 cmp -s "${file##*/}" "$file"
	cp "$BATS_FILE_TMPDIR"/*.o .
	compile -c "${file##*/}"
	compile ./*.o -Wl,--wrap=epoch_step -o checker
	run -1 timeout 600 ./checker "$1"
	grep "^not ok" <<<"$output"
	grep -Ex "not ok - ($2)" <<<"$output"
}

@test "a read goes past the writer's start in the anchor" {
	objects shm 'a byte is doubled|a byte is lost or out of order|FIONREAD .*' receive_from_next_source \
		's/transfer, plan.limit)/transfer, UINT64_MAX)/'
}

@test "a peek consumes bytes of the link" {
	objects shm 'a byte is lost or out of order|a reader waits for ever' receive_on_link 's/transfer->flags & MSG_PEEK/false/'
}

@test "a read of several bytes takes the error that a relative should get" {
	objects shm 'the stream ends cleanly before its last byte' take_from_anchor 's/transfer->done && anchor_poll/0 \&\& anchor_poll/'
}

@test "a refill leaves out the bytes of the link" {
	objects shm 'a byte is lost or out of order|the stream ends cleanly before its last byte' gather \
		's/copy_from_link(session->link, remains)/(void)0/'
}

@test "a refill gives a clean end to a stream that has lost bytes" {
	objects fabric 'the stream ends (cleanly|although) .*' refill_anchor 's/ && whole && events & POLLRDHUP//'
}

@test "poll does not show bytes on the link during a hand-back" {
	objects shm 'poll does not show that a read would return' careful_rx_events 's/plan.source == READ_LINK/false/'
}

@test "an exit ends the epoch although a replay of bytes already read is still to come" {
	objects fabric 'a byte is doubled' may_end \
		's/is_rx_over(epoch)/& || (epoch->closing == CLOSING_AT_EXIT \&\& epoch_overlap(epoch, link))/'
}

@test "a reader leaves the link before it has discarded the overlap" {
	objects shm 'a byte is doubled' anchor_suffices 's/!epoch_overlap(epoch, link)/link/'
}

@test "a reader goes to the link before it has read the anchor up to the start" {
	objects shm 'a byte is lost or out of order|a reader waits for ever' epoch_plan 's/!is_past_start(epoch)/false/'
}

@test "a replay leaves out bytes that came from a pipe" {
	objects shm 'a byte is lost or out of order|a reader waits for ever|the stream ends cleanly .*' \
		take_frozen_tx 's/ + epoch->unpublished//'
}

@test "a shutdown goes ahead of the replay" {
	objects shm 'the stream ends cleanly before its last byte|the stream is reset without need' \
		epoch_shutdowns 's/epoch_is_tx_done(epoch) && //'
}

@test "an escape takes every replay for exact" {
	objects fabric 'a byte is doubled|a byte is lost or out of order' replay_will_be_exact \
		's/return !link->consumed || .*/return true;/'
}

@test "an heir is not warned of a residue that only the owner can replay" {
	objects shm 'a byte is (lost or out of order|doubled)|a reader waits for ever|the stream is reset without need' \
		epoch_ownership 's/ && !is_irreplaceable(epoch, link)//'
}

@test "a reader does not salvage what a dead writer left in shared memory" {
	objects shm 'the stream is reset without need' take_result 's/move_rx(epoch, RX_SALVAGING)/doom(epoch, FATE_BROKEN)/'
}

@test "a reader never says that it has arrived" {
	objects trunk 'a writer waits for ever' advance_rx 's/|= NOTICE_ARRIVED/|= 0/'
}

@test "a forced wait has no escape" {
	objects shm 'a forced wait never ends|a relative waits for ever|the stream is reset without need' advance_escape \
		's/= ESCAPE_EXACT;/= ESCAPE_NONE;/'
}

@test "an action stays due once it is done" {
	objects shm 'the action loop never ends' take_result 's/epoch->done.flags = epoch->mine.flags;//'
}

@test "the fence comes down before the reset" {
	objects fabric 'a byte is doubled|a byte is lost or out of order' epoch_wants_fence 's/ || epoch_is_broken(epoch)//'
}

@test "no fence hides the FIN of a writer that is killed before its replay" {
	objects shm 'the stream ends cleanly before its last byte|a byte is lost or out of order' epoch_wants_fence \
		's/!epoch->shared_offsets || !has_readers(epoch)/true/'
}

@test "a writer on a fabric is killed without a reset" {
	objects fabric 'the stream ends cleanly before its last byte|the stream is reset without need' holds_only_copy \
		's/!epoch->shared_offsets/false/'
}

@test "a late credit is taken for a lie" {
	objects fabric 'an honest peer is taken for a broken one' bounds_are_valid 's/from <= link->consumed/from == link->consumed/'
}
