"""What a person sees on a terminal, and a CI log does not."""

import contextlib
import os
import pty
import re
import subprocess
import termios

import pytest

COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def on_a_terminal(attncheck, columns=100, **environment):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, columns))
    arguments = [attncheck.path, "fuzz", "cpu", "--time", "400ms", "--jobs", "1", *attncheck.small]
    shown = b""
    with subprocess.Popen(arguments, stdout=theirs, stderr=theirs, env={"TERM": "xterm", **environment}):
        os.close(theirs)
        with contextlib.suppress(OSError):  # the end of a terminal's output is an error
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    return shown.decode()


def test_a_terminal_gets_a_bar_and_colour(attncheck):
    shown = on_a_terminal(attncheck)
    assert re.search(r"\r\[[= ]+\] [\d,]+ cases?, \d+ a second, 0 failed, \d+ s left", shown)
    assert COLOUR.search(shown)


@pytest.mark.parametrize("environment", [{"NO_COLOR": "1"}, {"TERM": "dumb"}])
def test_colour_can_be_refused_and_the_bar_fits_the_width(attncheck, environment):
    shown = on_a_terminal(attncheck, columns=30, **environment)
    assert not COLOUR.search(shown)
    assert all(len(line) < 30 for line in re.findall(r"\r([^\r\n]*)\x1b\[K", shown))


def test_a_log_gets_plain_lines(attncheck):
    run = attncheck("fuzz", "cpu", "--cases", 20, *attncheck.small)
    assert not re.search("[\x1b\r]", run.out + run.err)
    assert re.search(r"\d+ passed, 0 failed, \d+ inconclusive, \d+ unsupported", run.out)


def test_the_replay_command_keeps_the_time_out(attncheck):
    kernel = attncheck.misbehaving("hang")
    run = attncheck("replay", kernel, attncheck.case(kv_len=7), "--timeout", "200ms", "--no-shrink")
    assert f"attncheck replay {kernel} - --timeout 200ms\n" in run.out
