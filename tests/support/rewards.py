"""Reward functions for the tests' runs."""

import os
import signal
import subprocess
import time


def vowels(completion, row):
    return 0.1 + 0.35 * sum(letter in "aeiou" for letter in completion)


def by_row(completion, row):
    return row["score"]


def with_alarm(completion, row):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # raises off the main thread
    print("noise from the reward")
    return len(completion) > 4


def raises(completion, row):
    return row["absent"]


def hangs(completion, row):
    subprocess.Popen(["sleep", "600"])
    time.sleep(600)


def exits(completion, row):
    os._exit(3)


def not_a_number(completion, row):
    return float("nan")


def forgets_to_return(completion, row):
    pass
