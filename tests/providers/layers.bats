#!/usr/bin/env bats
# In util/, api/ stands on wire/, and wire/ on base/.

load ../helpers

# symbols NM-OPTION FOLDER...
symbols() {
	local folder
	for folder in "${@:2}"; do
		nm -P -g "$1" "$BUILD/util/$folder"/.libs/*.o
	done | awk 'NF > 1 { print $1 }' | sort -u
}

@test "no include points up" {
	run -1 grep -rnE '#include "(util/(wire|api)|rxd|sockets_prov|rstream)/' "$SOURCE/util/base"
	run -1 grep -rnE '#include "(util/api|rxd|sockets_prov|rstream)/' "$SOURCE/util/wire"
}

@test "no call points up" {
	assert_contains "$(comm -12 <(symbols -u api) <(symbols --defined-only wire))" connection_submit
	assert_equal "$(comm -12 <(symbols -u base) <(symbols --defined-only wire api))" ""
	assert_equal "$(comm -12 <(symbols -u wire) <(symbols --defined-only api))" ""
}
