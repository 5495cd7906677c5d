import json
import subprocess
import sys
import time

import httpx

from ska import Device

SKA = (sys.executable, "-m", "ska")


def ska(*words, prefix=()):
    argv = [*prefix, *SKA, *map(str, words)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120)


def ska_json(*words):
    done = ska(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_one_line(done, status, words):
    lines = [line for line in done.stderr.splitlines() if not line.startswith("{")]
    assert (done.returncode, len(lines)) == (status, 1), done.stderr
    assert words in lines[0]


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def enrol(server, scratch, name):
    server.invite(name, scratch / f"{name}.invite")
    Device.enroll(scratch / f"{name}.invite", scratch / name).close()
    return scratch / name


def set_link_lifetime(server, seconds):
    path = server.path / "ska.toml"
    path.write_text(f"link_lifetime = {seconds}\n{path.read_text()}")


def client(agent, context=None):
    return httpx.Client(
        base_url=f"https://127.0.0.1:{agent.port}",
        verify=context or agent.context(),
        trust_env=False,
        timeout=60,
    )
