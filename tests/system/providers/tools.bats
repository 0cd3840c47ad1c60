#!/usr/bin/env bats
# The plug-ins under libfabric's own programs.

load ../../lib/helpers

setup() {
	need fi_info fi_pingpong
	export FI_PROVIDER_PATH=$BUILD/sockets_prov/.libs:$BUILD/rxd/.libs
	if [[ $SANITIZERS == *address* ]]; then
		LD_PRELOAD=$(ldd "$BUILD/rxd/.libs/libfabsock_rxd-fi.so" | awk '/libasan/ { print $3 }')
		[[ $LD_PRELOAD ]] || skip "the sanitizer's runtime is not a shared library"
		export LD_PRELOAD ASAN_OPTIONS=detect_leaks=0
	fi
}

# pingpong PROVIDER TYPE LAST_SIZE: checks the data at every size.
pingpong() {
	local port options=(-p "$1" -d lo -e "$2" -c -S all -I 2)
	port=$(free_port)
	start server fi_pingpong "${options[@]}" -B "$port"
	wait_for_port "$port"
	run limited fi_pingpong "${options[@]}" -P "$port" 127.0.0.1
	assert_equal "$status" 0
	assert_equal "${lines[-1]%% *}" "$3"
}

@test "fi_info lists both providers" {
	run limited fi_info -l
	assert_contains "$output" fabsock_sockets:
	assert_contains "$output" fabsock_rxd:
}

@test "no layer of libfabric's puts itself over them" {
	run limited fi_info -p fabsock_sockets -t FI_EP_RDM
	assert_equal "$(grep provider: <<<"$output" | sort -u)" "provider: fabsock_sockets"
}

@test "fi_info shows rxd's settings" {
	local name settings
	settings=$(limited fi_info -e | tr -d '\0')
	for name in WINDOW RETRIES SPIN_COUNT PEER_LIMIT PACKET_SIZE CARRIER; do
		assert_contains "$settings" "FI_FABSOCK_RXD_$name"
	done
}

@test "a bad setting is named in libfabric's log" {
	FI_LOG_LEVEL=warn FI_FABSOCK_RXD_WINDOW=many run limited fi_info -p fabsock_rxd
	assert_contains "$output" 'window must be a number from 1 to 4096, not "many"'
}

@test "fi_pingpong passes on fabsock_sockets" {
	pingpong fabsock_sockets msg 6m
}

@test "fi_pingpong passes on fabsock_rxd" {
	pingpong fabsock_rxd msg 6m
}

@test "fi_pingpong passes on fabsock_rxd's RDM endpoints" {
	pingpong fabsock_rxd rdm 6m
}

@test "fi_pingpong passes on datagrams" {
	pingpong fabsock_sockets dgram 48k
}

@test "the plug-ins export only their entry point" {
	need nm
	local library
	for library in "$BUILD"/{sockets_prov,rxd}/.libs/lib*-fi.so; do
		assert_equal "$(nm -D --defined-only "$library" | awk '$3 !~ /^_/ { print $3 }')" fi_prov_ini
	done
}
