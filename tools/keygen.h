/* fabsock keygen */
#pragma once

/* argv[0] is the subcommand's name. Returns the exit status: 0, 1 on failure, 2 on wrong usage. */
int keygen_main(int argc, char **argv);
