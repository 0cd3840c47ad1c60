#!/usr/bin/env bats
# The short forms of bench/scale: what can be counted without a clock.

load ../lib/helpers

# measure MODE [OPTION...]: puts each figure in $figures.
measure() {
	local name value
	DEADLINE=200 run -0 preloaded FABSOCK_TRANSPORT=shm "$BUILD/bench/streams" "$@"
	echo "$output"
	declare -gA figures
	while read -r name value; do
		figures[$name]=$value
	done <<<"$output"
}

unless_sanitized() {
	[[ $SANITIZER_RUNTIME ]] || "$@"
}

@test "500 busy streams are fast with few descriptors, and give their memory back when idle" {
	FABSOCK_IDLE=1 measure many --count 500 --seconds 60 --idle 4
	assert_below 475 "${figures[fast]}"
	assert_below "${figures[hidden_descriptors]}" 65
	unless_sanitized assert_below "${figures[small_bytes_each]}" 16385
	unless_sanitized assert_below "${figures[idle_bytes_each]}" 16385
}

@test "past the cap on ring memory, streams stay on the kernel and say so" {
	FABSOCK_MEMORY=8M measure many --count 50 --seconds 60
	assert_below 0 "${figures[fast]}"
	assert_below "${figures[fast]}" 17
	assert_equal "${figures[capped]}" $((50 - figures[fast]))
}

@test "connections that come and go leave nothing behind" {
	FABSOCK_UPGRADE_AFTER=0 measure turnover --count 2000 --seconds 60
	assert_equal "${figures[fast]}" 2000
	assert_below "${figures[more_descriptors]}" 1
	unless_sanitized assert_below "${figures[more_mappings]}" 5
	unless_sanitized assert_below "${figures[more_kibibytes]}" 200
}

@test "sixteen busy processes get their bytes" {
	measure crowd --count 8 --seconds 1
	assert_below 0 "${figures[trips_per_second]}"
}
