#!/usr/bin/env bats
# The manual keeps up with the code.

load command

# assert_documented PAGE WORD...
assert_documented() {
	local word
	(($# > 2))
	for word in "${@:2}"; do
		sed 's/\\-/-/g; s/\\f[BIP]/ /g' "$SOURCE/man/$1" | grep -qwe "$word" || fail "$word is not in man/$1"
	done
}

settings_in_code() {
	grep -rhoE --include '*.[ch]' '"FABSOCK_[A-Z_]+"' "$SOURCE"/{preload,rstream,tools} | tr -d '"' | sort -u
}

@test "every user's setting in the code is in fabsock(7), and no other" {
	assert_equal "$(sed -n 's/^\.B \(FABSOCK_[A-Z_]*\)$/\1/p' "$SOURCE/man/fabsock.7" | sort -u)" \
		"$(settings_in_code | grep -v ^FABSOCK_TEST_)"
}

@test "every test hook in the code is in development.md, and no other" {
	assert_equal "$(grep -oP '^\| `\KFABSOCK_TEST_[A-Z_]+' "$SOURCE/docs/development.md" | sort -u)" \
		"$(settings_in_code | grep ^FABSOCK_TEST_)"
}

@test "every reason is in fabsock(7)" {
	mapfile -t reasons < <(grep -oP 'X\([A-Z_]+, "\K[^"]+' "$SOURCE/rstream/base/reason.h")
	assert_documented fabsock.7 "${reasons[@]}"
}

@test "every option is in fabsock(1)" {
	mapfile -t options < <(for part in survey run status metrics off doctor bench; do fabsock "$part" --help; done | grep -oE -e '--[a-z-]+')
	assert_documented fabsock.1 "${options[@]}"
}

# completions WORD...: what bash offers for the last.
completions() {
	# shellcheck source=tools/completion/fabsock
	. "$SOURCE/tools/completion/fabsock"
	COMP_WORDS=(fabsock "$@") COMP_CWORD=$#
	_fabsock
	echo " ${COMPREPLY[*]} "
}

@test "every command is in fabsock(1), and is completed with its options" {
	local part option
	for part in $(fabsock --help | grep -oP '^  \K[a-z]+(?=  )'); do
		assert_documented fabsock.1 fabsock "fabsock $part"
		assert_contains "$(completions '')" " $part "
		for option in $(fabsock "$part" --help | grep -oP '^ +(-\w, )?\K--[a-z-]+'); do
			assert_contains "$(completions "$part" --)" " $option "
		done
	done
}

@test "every call and socket option is in fabsock(3)" {
	mapfile -t names < <(grep -oP '\br[a-z_]+(?=\()|\b(RDMA|FABSOCK_SO)_[A-Z]+' "$SOURCE/include/fabsock/rsocket.h")
	assert_documented fabsock.3 "${names[@]}"
}

@test "the manual pages format without warnings" {
	need man
	for page in "$SOURCE"/man/*.[137]; do
		assert_equal "$page$(LC_ALL=C.UTF-8 MANWIDTH=80 man --warnings -l "$page" 2>&1 >/dev/null)" "$page"
	done
}

@test "the links of the README and the other pages lead somewhere" {
	cd "$SOURCE"
	for page in *.md docs/*.md docs/formats/*.md; do
		while read -r link; do
			[[ -e $(dirname "$page")/$link ]] || fail "$page links $link"
		done < <(grep -oP '\]\(\K[^)#:]+(?=[)#])' "$page")
	done
}
