"""Parse the arguments, run a command, and turn its errors into exit codes."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from shardwise import __version__
from shardwise.cli import check, export, init, plan, report, train, verl
from shardwise.cli import eval as evaluate
from shardwise.errors import InputError, ShardwiseError
from shardwise.journal import notices
from shardwise.rl.workers.preemption import PreemptedError

FAILED, BAD_INPUT, REQUEUE = 1, 2, os.EX_TEMPFAIL


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("shardwise", description="RL post-training of language models.")
    parser.add_argument("--version", action="version", version=f"shardwise {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (init, train, evaluate, report, plan, check, export, verl):
        command.add_to(commands)
    options, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(options, "settings") or any(each.startswith("-") and "=" not in each for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # settings that came after a flag, or were written like one
        options.settings += rest

    notices.quieten_dependencies()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    notices.show()
    try:
        options.run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has enough
        pass
    except (ShardwiseError, OSError) as error:
        notices.say(f"shardwise: {error}")
        return REQUEUE if isinstance(error, PreemptedError) else BAD_INPUT if isinstance(error, InputError) else FAILED
    except MemoryError:
        notices.say("shardwise: out of memory")
        return FAILED
    except KeyboardInterrupt:
        notices.say("shardwise: interrupted by Ctrl-C")
        return 128 + signal.SIGINT
    finally:
        _drop_what_cannot_be_written()
    return 0


def _drop_what_cannot_be_written() -> None:
    """Python would try again as it exits, and then put a code of its own in place of ours."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
