#!/usr/bin/env bats
# Providers that have only FI_EP_RDM: libfabric's tcp;ofi_rxm, and strict.c. LONG=1 runs all the conformance cases.

load ../command/command
load ../../lib/conformance
load ../../lib/runs

RXM='ofi:tcp;ofi_rxm'
export FI_PROVIDER_PATH=$BUILD/tests/system/rdm/.libs

conforms_in_part_on() {
	if [[ ${LONG:-} ]]; then
		conforms_on "$1"
	else
		FABSOCK_TRANSPORT=$1 CONFORMANCE_HEAT_SECONDS=30 DEADLINE=600 limited python3 "$CONFORMANCE/run" \
			--preload "$PRELOAD_LIBRARY" --require-fast --timeout 120 bulk_both_ways half_close send_queue_shows
	fi
}

# with_device PATH: from here on, commands run where /sys has that device and no other.
with_device() {
	# shellcheck disable=SC2016,SC2034 # for the inner shell, and for `limited`
	INSIDE=(unshare -Urm sh -c 'mount -t tmpfs none /sys/class && mount -t tmpfs none /sys/bus &&
		mkdir -p "/sys/$0" "/sys/class/infiniband/${0##*/}" && exec "$@"' "$1")
	limited true || skip "no mount namespace can be made"
}

# hardware_opens [NAME=VALUE...]
hardware_opens() {
	local report
	report=$(limited env FABSOCK_TRANSPORT=hardware "$@" "$FABSOCK" doctor) || true
	echo "$report"
	[[ $report =~ ok\ +hardware\ +its\ provider\ opens ]]
}

is_on() {
	"$FABSOCK" status --json "$STARTED" | jq -e --arg path "$1" '.[0].path == $path'
}

@test "the carrier works on the strict provider" {
	limited "$BUILD/tests/system/rdm/carrier_test" ofi:strict
}

@test "the carrier works on tcp;ofi_rxm" {
	limited "$BUILD/tests/system/rdm/carrier_test" "$RXM"
}

@test "conformance cases pass on the strict provider" {
	conforms_in_part_on ofi:strict
}

@test "conformance cases pass on tcp;ofi_rxm" {
	conforms_in_part_on "$RXM"
}

@test "faults on the strict provider" {
	test_on ofi:strict random/faults/faults --seed 50000 --count "$(amount 8 2000)" --fast 25
}

@test "faults on tcp;ofi_rxm" {
	test_on "$RXM" random/faults/faults --seed 60000 --count "$(amount 8 2000)" --fast 25
}

@test "a stream takes the next transport if the fabric does not reach its peer" {
	export FABSOCK_TRANSPORT=ofi:strict,sockets
	serve
	start_preloaded client STRICT_DEAF=1 FABSOCK_LOG=1 "${CLIENT[@]}" "from provoke import *; chatter(sock)"
	wait_until is_on sockets
}

@test "hardware takes a NIC's provider, and none in software" {
	with_device class/infiniband/nic0
	hardware_opens STRICT_NAME=efa
	hardware_opens STRICT_NAME=psm3 STRICT_DEVICE=nic0
	run -1 hardware_opens STRICT_NAME=psm3 STRICT_DEVICE=eth0
	run -1 hardware_opens
}

@test "doctor's advice fits the NIC" {
	with_device bus/pci/drivers/efa/0/infiniband/nic0
	run -1 hardware_opens
	assert_contains "$output" "security group"
	assert_contains "$output" "fi_info -p efa -t FI_EP_RDM"
	[[ $output != *ibverbs-providers* ]]
	with_device class/cxi/cxi0
	run -0 hardware_opens STRICT_NAME=cxi
	assert_contains "$output" "same VNI"
}
