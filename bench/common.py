"""What the benchmarks share: running programs, starting servers, reading reports, and comparing rounds."""

import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

Environment = dict[str, str]
Figures = dict[str, float]

_scratch = tempfile.TemporaryDirectory()
WORK = Path(_scratch.name)
os.environ["PATH"] += ":/usr/sbin"
PLAIN = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}


def output(command: list[str], environment: Environment = PLAIN) -> str:
    done = subprocess.run(command, env=environment, cwd=WORK, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed: {done.stderr[-300:]}")
    return done.stdout


def compile_program(name: str, *flags: str) -> None:
    output(["cc", "-O2", *flags, "-o", name, f"{Path(__file__).resolve().with_name(name)}.c"])


def enter_own_network(*options: str) -> None:
    """Runs this script again in a new network namespace, with these further options of unshare."""
    if not os.environ.get("BENCH_ALONE"):
        _scratch.cleanup()
        os.execvpe("unshare", ["unshare", "-n", *options, sys.executable, *sys.argv], {**os.environ, "BENCH_ALONE": "1"})
    output(["ip", "link", "set", "lo", "up"])


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port: int) -> bool:
    return bool(output(["ss", "-Hltn", f"sport = :{port}"]))


def await_listener(server: subprocess.Popen, port: int) -> None:
    deadline = time.monotonic() + 60
    while not is_listening(port):
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"this did not start: {server.args}")
        time.sleep(0.02)


@contextlib.contextmanager
def serving(command: list[str], port: int, environment: Environment) -> Iterator[None]:
    with subprocess.Popen(command, env=environment, cwd=WORK, stdout=subprocess.DEVNULL) as server:
        try:
            await_listener(server, port)
            yield
        finally:
            server.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                server.wait(5)
            server.kill()


def nginx_command(listen: str, directives: str) -> list[str]:
    """Writes the settings of an nginx that says hello."""
    paths = " ".join(f"{kind}_temp_path {WORK};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (WORK / "nginx.conf").write_text(f"""daemon off; pid {WORK}/pid; error_log {WORK}/log; {directives}
        http {{ access_log off; keepalive_requests 100000000; {paths}
        server {{ listen {listen}; return 200 "hello"; }} }}""")
    return ["nginx", "-e", f"{WORK}/log", "-c", f"{WORK}/nginx.conf"]


def wrk_rate(report: str) -> float:
    if "Socket errors" in report or "Non-2xx" in report:
        sys.exit(report)
    return float(re.findall(r"Requests/sec:\s+(\S+)", report)[0])


def redis_rate(report: str) -> float:
    return float(report.splitlines()[-1].split(",")[1].strip('"'))


def iperf3_megabytes(report: str) -> float:
    return json.loads(report)["end"]["sum_received"]["bits_per_second"] / 8e6


def medians(rounds: Iterable[tuple[float, float]]) -> tuple[float, ...]:
    """Of our figures, of theirs, and of the ratios within each round."""
    return tuple(map(statistics.median, zip(*((ours, theirs, ours / theirs) for ours, theirs in rounds))))
